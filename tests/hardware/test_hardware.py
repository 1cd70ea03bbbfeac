"""Detection, against trees of files and a stand-in for NVML."""

import csv
import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest

from launcher.config import Settings
from launcher.errors import StokerError
from launcher.hardware import amd, ascend, detect, host, intel, nvidia
from launcher.hardware.bandwidth import bandwidth
from launcher.hardware.machine import Machine
from launcher.hardware.profiles import built_in, load_profile, to_toml
from launcher.planning.candidate import usable_devices
from launcher.process import probe
from launcher.units import GIB, MIB

BARE = Machine(16 * GIB, 12 * GIB)


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.fixture(autouse=True)
def _everything_visible(monkeypatch):
    for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        monkeypatch.delenv(name)


def card(uuid, instances=None, total=24 * GIB, name="RTX 3090", capability=(8, 6)):
    return SimpleNamespace(
        uuid=uuid, instances=instances, total=total, free=total - GIB, name=name, capability=capability
    )


@pytest.fixture
def nvml(monkeypatch):
    def refuse(code):
        raise pynvml.NVMLError(code)

    def install(*cards, failure=None):
        functions = {
            "Init": lambda: failure and refuse(failure),
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "550.54",
            "SystemGetCudaDriverVersion": lambda: 12040,
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": lambda index: cards[index] or refuse(pynvml.NVML_ERROR_GPU_IS_LOST),
            "DeviceGetName": lambda handle: handle.name,
            "DeviceGetUUID": lambda handle: handle.uuid,
            "DeviceGetMemoryInfo": lambda handle: handle,
            "DeviceGetCudaComputeCapability": lambda handle: handle.capability,
            "DeviceGetMigMode": lambda h: (
                refuse(pynvml.NVML_ERROR_NOT_SUPPORTED) if h.instances is None else [1, 1]
            ),
            "DeviceGetMaxMigDeviceCount": lambda handle: 7,
            "DeviceGetMigDeviceHandleByIndex": lambda h, n: (
                h.instances[n] if n < len(h.instances) else refuse(pynvml.NVML_ERROR_NOT_FOUND)
            ),
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    return install


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "01"), ("1", "1"), ("1, 0", "10"), ("GPU-b", "1"), ("0,7,1", "0"), ("", ""), ("-1", "")],
)
def test_cuda_visible_devices(nvml, monkeypatch, tmp_path, visible, expected):
    nvml(card("GPU-a1"), card("GPU-b2"))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = nvidia.detect(BARE, tmp_path)
    assert "".join(device.selector for device in machine.accelerators) == expected
    assert (machine.driver_cuda, machine.unusable) == ((12, 4), ())


def test_mig_instances_are_the_devices(nvml, tmp_path):
    nvml(card("GPU-a", [card("MIG-1", total=10 * GIB), card("MIG-2", total=10 * GIB)], total=80 * GIB))
    devices = nvidia.detect(BARE, tmp_path).accelerators
    assert [(d.selector, d.memory_total, d.partition) for d in devices] == [
        ("MIG-1", 10 * GIB, True),
        ("MIG-2", 10 * GIB, True),
    ]


def test_a_lost_card_is_reported_and_the_others_are_kept(nvml, tmp_path):
    nvml(None, card("GPU-b"))
    machine = nvidia.detect(BARE, tmp_path)
    assert [device.selector for device in machine.accelerators] == ["GPU-b"]  # CUDA may number it 0 or 1.
    assert "GPU 0" in machine.unusable[0].message


def test_a_card_without_a_driver_is_not_taken_for_no_card(nvml, tmp_path):
    nvml(failure=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert nvidia.detect(BARE, tmp_path).unusable == ()
    tree(tmp_path, {"sys/bus/pci/devices/0/vendor": "0x10de", "sys/bus/pci/devices/0/class": "0x030000"})
    assert nvidia.detect(BARE, tmp_path).unusable[0].cause == "device-not-visible"


def test_under_wsl_the_driver_is_updated_in_windows(nvml, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    nvml(failure=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert "in Windows" in nvidia.detect(replace(BARE, wsl=True), tmp_path).unusable[0].fix


def test_a_driver_that_hangs_is_reported(monkeypatch, tmp_path):
    released = threading.Event()
    monkeypatch.setattr(probe, "TIMEOUT", 0.2)
    monkeypatch.setattr(nvidia, "detect", lambda *_: released.wait())
    assert "NVIDIA driver did not answer" in detect.detect_accelerators(BARE, tmp_path).unusable[0].message
    released.set()


@pytest.mark.parametrize(("sample", "profile"), [("h100", "h100"), ("l40s", "l40s")])
def test_profiles_agree_with_real_cards(shared, sample, profile):
    (row,) = csv.DictReader(
        (shared / f"engines/data/nvidia-smi-query-{sample}.csv").read_text().splitlines(),
        skipinitialspace=True,
    )
    (device,) = load_profile(profile).accelerators
    assert (device.name, f"{device.memory_total // MIB} MiB") == (row["name"], row["memory.total [MiB]"])
    assert ".".join(map(str, device.capability)) == row["compute_cap"]


def npu_smi(folder, monkeypatch, info, mapping="/dev/null"):
    tree(folder, {"bin/npu-smi": f'#!/bin/sh\n[ "$2" = -m ] && exec cat "{mapping}"\nexec cat "{info}"\n'})
    (folder / "bin/npu-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
    return ascend.detect(BARE, folder)


@pytest.mark.parametrize(
    ("chip", "family", "selectors", "total", "free"),
    [
        ("910ProB", "910", "0", 32768, 2057),
        ("910A", "910", "01234567", 32768, 32768),
        ("910B1", "a2", "01", 65536, 1243),
        ("310P3", "310p", "01", 21525, 19677),
        ("310", "310", "0123", 8192, 5489),
    ],
)
def test_real_npu_smi_output(shared, tmp_path, monkeypatch, chip, family, selectors, total, free):
    data = shared / "engines/data"
    machine = npu_smi(
        tmp_path, monkeypatch, data / f"npu-smi-{chip}.txt", data / f"npu-smi-{chip}-mapping.txt"
    )
    first = machine.accelerators[0]
    assert (first.ascend_family, first.memory_total // MIB, first.memory_free // MIB) == (family, total, free)
    assert "".join(device.selector for device in machine.accelerators) == selectors
    assert machine.has_bfloat16(first) == (family == "a2")


def test_ascend_versions_and_an_unhealthy_chip(tmp_path, monkeypatch):
    rows = "| 0  Ascend910 | OK | - 40 0 / 0 |\n| 0 0 | bus | 0 0 / 0 3000/ 65536 |\n| 0  Ascend910 | Critical | - 40 0 / 0 |\n| 1 1 | bus | 0 0 / 0 1/ 65536 |"
    files = {
        "driver/version.info": "Version=1\npackage_version=25.5",
        "cann/version.info": "Version=8.5.0",
        "mindie/latest/version.info": "Ascend-mindie : 2.3.0",
    }
    tree(tmp_path, {"info": rows, **{f"usr/local/Ascend/{name}": text for name, text in files.items()}})
    machine = npu_smi(tmp_path, monkeypatch, tmp_path / "info")
    assert (machine.driver, machine.cann, machine.mindie) == ("25.5", "8.5.0", "2.3.0")
    assert [device.ascend_family for device in machine.accelerators] == ["a3"]
    assert "Critical" in machine.unusable[0].message


def test_amd(tmp_path):
    nodes, memory = "sys/class/kfd/kfd/topology/nodes", "sys/class/drm/renderD128/device/mem_info_vram"
    properties = {
        f"{nodes}/0/properties": "gfx_target_version 0",
        f"{nodes}/1/properties": "gfx_target_version 90010\ndrm_render_minor 128",
    }
    tree(tmp_path, {**properties, f"{memory}_total": 64 * GIB, f"{memory}_used": GIB})
    assert amd.detect(BARE, tmp_path).unusable[0].cause == "permission-denied"
    (device,) = amd.detect(BARE, tree(tmp_path, {"dev/kfd": ""})).accelerators
    assert (device.gfx, device.memory_free) == ("gfx90a", 63 * GIB)


@pytest.mark.parametrize(
    ("target", "simds", "carved_out", "expected"),
    [(110500, 32, 1, [(8 * GIB, True)]), (110501, 80, 96, [(96 * GIB, False)]), (100306, 4, 1, [])],
    ids=["a Radeon 890M", "most memory set aside by the firmware", "inside a desktop Ryzen"],
)
def test_amds_integrated_gpus(tmp_path, target, simds, carved_out, expected):
    node = f"gfx_target_version {target}\nsimd_count {simds}\ndrm_render_minor 128"
    memory = "sys/class/drm/renderD128/device/mem_info"
    files = {f"{memory}_vram_total": carved_out * GIB, f"{memory}_gtt_total": 8 * GIB, "dev/kfd": ""}
    machine = amd.detect(
        BARE, tree(tmp_path, {"sys/class/kfd/kfd/topology/nodes/1/properties": node, **files})
    )
    assert [(device.memory_total, device.integrated) for device in machine.accelerators] == expected


@pytest.mark.parametrize(
    ("chip", "revision", "target", "name", "gigabytes"),
    [
        ("0x744c", "0xc8", 110000, "AMD Radeon RX 7900 XTX", 960),
        ("0x744c", "0xcc", 110000, "AMD Radeon RX 7900 XT", 800),
        ("0x1586", "0xc1", 110501, "AMD Radeon 8060S", 256),
        ("0x731f", "0xc5", 100100, "AMD Radeon RX 5700 XT", 448),
        ("0x7fff", "0x00", 120001, "AMD gfx1201", 0),
    ],
)
def test_a_radeon_is_named_by_its_pci_id(tmp_path, chip, revision, target, name, gigabytes):
    node = f"gfx_target_version {target}\nsimd_count 80\ndrm_render_minor 128"
    files = {"device": chip, "revision": revision, "mem_info_vram_total": 16 * GIB}
    tree(tmp_path / "sys/class/drm/renderD128/device", files)
    tree(tmp_path, {"usr/share/libdrm/amdgpu.ids": "731F,\tC5,\tAMD Radeon RX 5700 XT\n", "dev/kfd": ""})
    (device,) = amd.detect(
        BARE, tree(tmp_path, {"sys/class/kfd/kfd/topology/nodes/1/properties": node})
    ).accelerators
    assert (device.name, bandwidth(BARE, device) or 0) == (name, gigabytes * 10**9)


@pytest.mark.parametrize(("wired_limit", "for_the_gpu"), [(0, 16 * GIB * 2 // 3), (14336, 12 * GIB)])
def test_a_macs_gpu_has_what_is_neither_wired_nor_compressed(tmp_path, monkeypatch, wired_limit, for_the_gpu):
    pages = {"free": 1, "active": 7, "inactive": 4, "wired down": 3, "occupied by compressor": 1}
    lines = "".join(f"Pages {kind}:      {gibibytes * 65536}.\n" for kind, gibibytes in pages.items())
    outputs = {
        "vm_stat": f"Mach Virtual Memory Statistics: (page size of 16384 bytes)\n{lines}",
        "sysctl": wired_limit,
    }
    for program, output in outputs.items():
        tree(tmp_path, {program: f"#!/bin/sh\necho '{output}'"})
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(host.sys, "platform", "darwin")
    monkeypatch.setattr(
        host.psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GIB, available=5 * GIB)
    )
    mac = Machine(*host.memory(tmp_path), os="macos", arch="arm64")
    (gpu,) = detect.detect_accelerators(mac, tmp_path).accelerators
    assert (mac.memory_free, gpu.memory_free) == (12 * GIB, for_the_gpu)


def test_intel(tmp_path):
    chips = {128: "0x46a6", 129: "0x56a0", 130: "0x64a0"}  # Iris Xe, an A770 of 8 GiB, and an Arc 140V
    for minor, chip in chips.items():
        tree(tmp_path / f"sys/class/drm/renderD{minor}/device", {"vendor": "0x8086", "device": chip})
    tree(
        tmp_path,
        {"sys/class/drm/renderD129/device/resource": "0x4000000000 0x41ffffffff 0x14220c\n0x0 0x0 0x0"},
    )
    assert [problem.cause for problem in intel.detect(BARE, tmp_path).unusable] == ["permission-denied"] * 2
    machine = intel.detect(BARE, tree(tmp_path, {f"dev/dri/renderD{minor}": "" for minor in chips}))
    assert machine.describe().split("; ")[:2] == [
        "Intel Arc A770, 7.4 GiB of 8.0 GiB free",
        "Intel Arc 140V, 8.0 GiB of 8.0 GiB free, shared with the CPU",
    ]
    assert usable_devices(machine, Settings()) == machine.accelerators[:1]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 512 * MIB,
            "sys/fs/cgroup/pod/memory.current": 400 * MIB,
            "sys/fs/cgroup/pod/memory.stat": f"inactive_file {200 * MIB}\nactive_file {100 * MIB}",
            "sys/fs/cgroup/pod/box/cpu.max": "150000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/hidden/by/the/container\n2:cpu,cpuacct:/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 512 * MIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 400 * MIB,
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {300 * MIB}",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(tmp_path, files):
    tree(tmp_path, files)
    assert (host.memory(tmp_path), host.usable_cores(tmp_path)) == ((512 * MIB, 412 * MIB), 1)


CPUS = "sys/devices/system/cpu"
INTEL_HYBRID = {"sys/devices/cpu_atom/cpus": "4-10,11"}
INTEL_HYBRID |= {f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n & 2}-{n | 1}" for n in range(4)}
BIG_LITTLE = {f"{CPUS}/cpu{n}/cpu_capacity": 1024 if n == 11 else 720 if n > 7 else 280 for n in range(12)}


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (INTEL_HYBRID, range(12), 2),
        (INTEL_HYBRID, range(4, 7), 3),
        (BIG_LITTLE, range(12), 4),
        ({}, range(12), 10),
    ],
    ids=["Intel", "only efficiency cores are allowed", "Arm", "all alike"],
)
def test_efficiency_cores_get_no_threads(tmp_path, monkeypatch, files, allowed, cores):
    tree(tmp_path, files)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 10)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: set(allowed))
    assert host.performance_cores(tmp_path) == cores


@pytest.mark.parametrize("name", built_in())
def test_a_saved_profile_reads_back(tmp_path, name):
    path = tmp_path / f"{name}.toml"
    path.write_text(to_toml(load_profile(name)))
    assert to_toml(load_profile(str(path))) == path.read_text()
    assert load_profile(str(path)).accelerators == load_profile(name).accelerators


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "我的 机器.TOML"
    path.write_text(
        built_in()["h100"].read_text().replace("kind", "Kind").replace('"cuda"', '"CUDA"'),
        encoding,
        newline="\r\n",
    )
    assert load_profile(f"{path}:8").accelerators == load_profile("H100:8").accelerators


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ('cores = 2\nmemroy = "8 GiB"', "Did you mean memory?"),
        ("cores = 2\nmemory = 8", "unit"),
        ("cores = ", "key = value"),
    ],
)
def test_a_bad_profile_says_what_to_write(tmp_path, text, hint):
    with pytest.raises(StokerError) as raised:
        load_profile(str(tree(tmp_path, {"p.toml": text}) / "p.toml"))
    assert hint in raised.value.fix


@pytest.mark.parametrize(
    ("name", "hint"), [("rtx3090", "rtx-3090"), ("h100:0", "h100:2"), ("cpu-16gb:2", "--profile cpu-16gb")]
)
def test_a_bad_profile_name(name, hint):
    with pytest.raises(StokerError) as raised:
        load_profile(name)
    assert hint in raised.value.fix
