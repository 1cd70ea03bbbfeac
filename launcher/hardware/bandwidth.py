"""The bandwidth of a device's memory, which bounds how fast one client gets tokens."""

import re

from launcher.hardware.machine import Device, Machine

# GB/s, as the makers give them. The first entry whose words are all in the device's name counts.
TABLE = """
    B300 8000, GB300 8000, B200 7700, GB200 8000, GH200 4000, H200 4800, H100 NVL 3900, H100 PCIe 2039,
    H100 3350, H800 PCIe 2039, H800 3350, H20 4000, A100 40GB 1555, A100 PCIe 1935, A100 2039, A800 2039,
    A30 933, A40 696, A10 600, A10G 600, A16 200, A2 200, L40S 864, L40 864, L20 864, L4 300, T4 320,
    V100 900, V100S 1134, P100 732, P40 346, GB10 273, Thor 273, AGX Orin 205, Orin 102,
    PRO 6000 1792, PRO 5000 1344, PRO 4500 896, PRO 4000 672, 6000 Ada 960, 5000 Ada 576, 4500 Ada 432,
    4000 SFF 280, 4000 Ada 360, 2000 Ada 224, A6000 768, A5000 768, A4500 640, A4000 448, A2000 288,
    RTX 8000 672, Quadro RTX 6000 672, TITAN RTX 672,
    RX 9070 640, RX 9060 320, R9700 640, 7900 XTX 960, 7900 XT 800, 7900 GRE 576, RX 7800 624, RX 7700 432,
    RX 7600 288, RX 6950 576, RX 6900 512, RX 6800 512, RX 6750 432, RX 6700 384, RX 6650 280, 6600 XT 256,
    RX 6600 224, RX 5700 448, W7900 864, W7800 576, MI355X 8000, MI350X 8000, MI325X 6000, MI300X 5300,
    MI300A 5300, MI250 1638, MI250X 1638, MI210 1638, MI100 1229, MI50 1024, MI60 1024,
    8060S 256, 8050S 256, Strix Halo 256, 890M 120, 880M 120, 780M 90, 760M 90, 680M 77,
    B580 456, B570 380, B60 456, B50 224, A770 560, A750 512, A580 512, A380 186,
    5090 Laptop 896, 5080 Laptop 896, 5070 Ti Laptop 672, 5070 Laptop 384, 5060 Laptop 384, 4090 Laptop 576,
    4080 Laptop 432, 4070 Laptop 256, 4060 Laptop 256, 4050 Laptop 192, 3080 Laptop 448, 3070 Laptop 448,
    3060 Laptop 336, 3050 Laptop 192,
    5090 1792, 5080 960, 5070 Ti 896, 5070 672, 5060 448, 5050 320, 4090 1008, 4080 717, 4070 Ti SUPER 672,
    4070 504, 4060 Ti 288, 4060 272, 3090 Ti 1008, 3090 936, 3080 Ti 912, 3080 760, 3070 Ti 608, 3070 448,
    3060 Ti 448, 3060 360, 3050 6GB 168, 3050 224, 2080 Ti 616, 2080 448, 2070 448, 2060 SUPER 448, 2060 336,
    1660 SUPER 336, 1660 Ti 288, 1660 192, 1650 128, 1080 Ti 484, 1080 320, 1070 256, 1060 192, 1050 112,
    M1 Ultra 800, M1 Max 400, M1 Pro 200, M1 68, M2 Ultra 800, M2 Max 400, M2 Pro 200, M2 100, M3 Ultra 819,
    M3 Max 400, M3 Pro 150, M3 100, M4 Max 546, M4 Pro 273, M4 120, M5 153
"""
ENTRIES = [(set(words), int(rate) * 10**9) for *words, rate in map(str.split, TABLE.upper().split(","))]
# What a CPU reaches: each core reads only so fast, and larger machines have more memory channels.
CORE, DESKTOP, SERVER_CORE, SERVER = 12e9, 45e9, 3e9, 200e9
ZEN_CORE = 21e9  # AMD's since Zen 4: they have AVX-512 with bfloat16, and unlike Intel's no AMX


def bandwidth(machine: Machine, device: Device) -> float | None:
    """Bytes a second. None for a chip that is not known, or for a part of one."""
    if device.kind == "cpu":
        is_zen = "avx512_bf16" in machine.cpu_flags and "amx_bf16" not in machine.cpu_flags
        core = ZEN_CORE if is_zen else CORE
        return min(core * machine.cores, max(DESKTOP, SERVER_CORE * machine.cores), SERVER)
    if device.partition:
        return None
    name = set(re.findall(r"[A-Z0-9]+", device.name.upper()))
    return device.bandwidth or next((rate for words, rate in ENTRIES if words <= name), None)
