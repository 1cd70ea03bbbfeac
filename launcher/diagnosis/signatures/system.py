"""Ports, disks, permissions and the orchestrator."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "port-in-use",
        clear="""
            libc          Address already in use
            vllm          EADDRINUSE
            tokenizers    AddrInUse
            report        {port is already allocated|Only one usage of each socket address}
            sglang        port * is {already in use|used by a process already}
            mindie        port * is occupied
        """,
        likely="""
            # llama.cpp gives no reason.
            llama.cpp     couldn't bind HTTP server socket
            torch         server socket has failed to listen on any local network address
            sglang        is not available in * seconds
        """,
        generic="""
            guess         port * {in use|not available|unavailable|occupied}
        """,
        weak="""
            guess         Failed to bind
            # Windows words the reason in the user's language.
            guess         listen tcp * bind
        """,
    ),
    Signature(
        "bind-address",
        decisive="""
            libc          Cannot assign requested address & {to bind|listen tcp|ZMQError|AddrNotAvailable}
            report        The requested address is not valid in its context & bind
        """,
        clear="""
            python        could not bind on any address out of
            # MindIE checks before this that the port is free.
            mindie        please check if {business|management} ip and * are legal
        """,
    ),
    Signature(
        "permission-denied",
        clear="""
            python        PermissionError
        """,
        likely="""
            libc          {Permission denied|Read-only file system}
            report        Access is denied
            mindie        {should not be writable by others|does not have permission to access the path}
            mindie        {Insufficient permissions for mode|Path permission exceeds maximum allowed}
            mindie        {path owner uid mismatch|owner id diff|does not have read and write permissions}
            mindie        Make sure the path's owner has execute permission
            mindie        but required no greater than
            python        getpwuid(): uid not found
        """,
        generic="""
            guess         {is not writable|no permission|no locator available}
        """,
        weak="""
            guess         {mkdir|chmod|chown|open} * Operation not permitted
        """,
        warning="""
            guess         Download failed * Permission denied
        """,
    ),
    Signature(
        "disk-full",
        clear="""
            libc          {No space left on device|Disk quota exceeded}
            tokenizers    StorageFull
            report        {not enough space on the disk|low on resource: ephemeral-storage}
            report        ephemeral local storage usage exceeds
        """,
        generic="""
            guess         {not enough|insufficient} * disk space
        """,
        warning="""
            hub           Not enough free disk space to download the file
        """,
    ),
    Signature(
        "probe-killed",
        likely="""
            report        failed {liveness|startup} probe
            vllm          KeyboardInterrupt: terminated
        """,
        # A startup probe fails many times in a healthy start.
        weak="""
            guess         Liveness probe failed
            guess         Startup probe failed & {Killing|CrashLoopBackOff}
        """,
    ),
    Signature(
        "env-collision",
        clear="""
            vllm          {appears to be a URI|VLLM_PORT * must be a valid integer}
            python        invalid literal for int() with base 10: tcp://
        """,
        likely="""
            guess         {invalid value|invalid int value|invalid port|could not parse|parsing} * tcp://
            guess         environment variable LLAMA_ARG_PORT: stoi
        """,
    ),
)
