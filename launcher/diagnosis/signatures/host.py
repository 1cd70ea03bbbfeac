"""Ports, disks, permissions and the orchestrator."""

from ..rules import Signature

SIGNATURES = (
    Signature(
        "port-in-use",
        clear="""
            {address already in use|EADDRINUSE|AddrInUse|Errno 98}
            port is already {allocated|in use}
            Only one usage of each socket address
            couldn't bind {HTTP server socket|to server socket}
            port * is {already in use|occupied|used by a process already}
            {Address in use|Errno 48|Errno 10048|WinError 10048|os error 98|errno: 98}
            port * {already used|already taken|already occupied|already bound|is in use|is being used|is busy}
            {Ports are not available|Cannot find empty port}
        """,
        likely="""
            Failed to bind to
            {ValueError|RuntimeError}: Port * is not available
            server socket has failed to listen on any local network address
            didn't have free ports for the requested pod ports
            {Could not|Cannot|Unable to|Failed to|Couldn't} {bind|listen on} * port
            {port|rpc_port|nccl_port} * is not available in * seconds
            # Windows words the reason in the user's language.
            listen tcp * bind & !cannot assign requested address & !permission denied & !is not valid
            Failed to listen * ip and port
            No address added out of total * resolved
        """,
        generic="""
            port * {in use|not available|unavailable|occupied}
        """,
    ),
    Signature(
        "permission-denied",
        clear="""
            {PermissionError|Errno 13|os error 13|Errno 30|os error 30}
            {mkdir|open|create} * {Permission denied|Read-only file system}
            permission denied while trying to connect to the Docker
        """,
        likely="""
            {Permission denied|Read-only file system|Access is denied}
            {Check path|file|path} * permission * {failed|invalid|too large|exceeds}
            {owner|ownership} * {is not the current user|does not match|doesn't match}
            should not be writable by others
            {does not have permission to access the path|Insufficient permissions for mode}
            {Path permission exceeds maximum allowed|path owner uid mismatch|owner id diff}
            {Errno 1 Operation not permitted|os error 1|EACCES|EROFS|PermissionDenied|WinError 5}
            {mkdir|chmod|chown|open|rename|symlink} * Operation not permitted
            {No|not have} * {permission|permissions} {to|for} * {path|directory|file|write|read}
            {insufficient|lacks} * {permission|permissions} {to|for} * {path|directory|file|write|read}
            does not have read and write permissions
            {directory|folder|path|cache} * is not {writable|writeable}
            permission is * but required no greater than
            Make sure the path's owner has execute permission
            cannot cache function * no locator available
            getpwuid(): uid not found
        """,
        warning="""
            Download failed * Permission denied
        """,
    ),
    Signature(
        "disk-full",
        clear="""
            {No space left on device|Disk quota exceeded|ENOSPC|Errno 28|os error 28}
            not enough space on the disk
            {not enough|insufficient} {free |}disk space
            low on resource: ephemeral-storage
            ephemeral local storage usage exceeds
            Usage of EmptyDir volume * exceeds the limit
            {disk is full|disk full|StorageFull|WinError 112}
            {os error 112|Errno 122|os error 122|out of disk space}
            {not enough|insufficient|no} {free |}{space|storage} {on|in} * {disk|volume|drive}
            {node had condition: DiskPressure|exceeded its local ephemeral storage limit}
        """,
        likely="""
            PytorchStreamWriter failed writing
            {Insufficient ephemeral-storage|untolerated taint * disk-pressure}
            OSError * requested and * written
        """,
        warning="Not enough free disk space to download the file",
    ),
    Signature(
        "probe-killed",
        likely="""
            failed {liveness|startup} probe
            KeyboardInterrupt: terminated
            {liveness|startup} probe * {will be restarted|killing|restarting container}
        """,
        # A startup probe fails many times in a healthy start.
        weak="""
            Liveness probe failed
            Startup probe failed & {Killing|CrashLoopBackOff|Back-off restarting|Exit Code: 137}
            Liveness probe errored
            {container is unhealthy|failed container health checks|did not pass the ping health check}
        """,
    ),
    Signature(
        "env-collision",
        clear="""
            appears to be a URI
            invalid literal for int() with base 10: tcp://
            {invalid value|could not parse|ParseInt: parsing|Atoi: parsing|invalid int value} tcp://
            invalid {value for|port} * tcp://
            tcp:// * is not a valid integer
            valid integer * input_value=tcp://
            {Port could not be cast to integer value as|could not convert string to float:} * tcp
            {too many colons in address|unknown port|invalid digit found in string} & PORT=tcp://
            invalid host in tcp://
            {invalid|parse|parsing|convert} * _PORT * tcp:// & !c10d
            {VLLM_PORT|SGLANG_PORT|OLLAMA_PORT} * must be a valid integer
            address tcp:// * too many colons in address
        """,
        likely="""
            environment variable LLAMA_ARG_PORT: stoi
        """,
    ),
)
