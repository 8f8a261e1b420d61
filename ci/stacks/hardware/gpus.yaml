# The names that `kiln inspect --gpu` takes. AMD's have the features that they start with.
products:
  v100: sm_70
  t4: sm_75
  a100: sm_80
  a30: sm_80
  a10: sm_86
  a10g: sm_86
  a40: sm_86
  rtx3090: sm_86
  orin: sm_87
  l4: sm_89
  l40: sm_89
  l40s: sm_89
  rtx4090: sm_89
  h20: sm_90
  h100: sm_90
  h200: sm_90
  gh200: sm_90
  b200: sm_100
  gb200: sm_100
  b300: sm_103
  gb300: sm_103
  thor: sm_110
  rtx5090: sm_120
  gb10: sm_121
  mi100: gfx908:sramecc+:xnack-
  mi210: gfx90a:sramecc+:xnack-
  mi250: gfx90a:sramecc+:xnack-
  mi250x: gfx90a:sramecc+:xnack-
  mi300a: gfx942:sramecc+:xnack-
  mi300x: gfx942:sramecc+:xnack-
  mi325x: gfx942:sramecc+:xnack-
  mi350x: gfx950:sramecc+:xnack-
  mi355x: gfx950:sramecc+:xnack-
  rx7900xtx: gfx1100
  w7900: gfx1100
  rx7800xt: gfx1101
  strixhalo: gfx1151
  rx9060xt: gfx1200
  rx9070xt: gfx1201

# NVIDIA promises no compatibility of machine code with these, or among them.
tegra: [32, 53, 62, 72, 87, 101]

# The processors that each of LLVM's generic targets runs on.
amd_generic:
  gfx9-generic: [gfx900, gfx902, gfx904, gfx906, gfx909, gfx90c]
  gfx9-4-generic: [gfx942, gfx950]
  gfx10-1-generic: [gfx1010, gfx1011, gfx1012, gfx1013]
  gfx10-3-generic: [gfx1030, gfx1031, gfx1032, gfx1033, gfx1034, gfx1035, gfx1036]
  gfx11-generic: [gfx1100, gfx1101, gfx1102, gfx1103, gfx1150, gfx1151, gfx1152, gfx1153]
  gfx12-generic: [gfx1200, gfx1201]

# EF_AMDGPU_MACH, by which a loose code object names its processor.
amd_machines:
  0x2a: gfx803
  0x2c: gfx900
  0x2d: gfx902
  0x2e: gfx904
  0x2f: gfx906
  0x30: gfx908
  0x31: gfx909
  0x32: gfx90c
  0x33: gfx1010
  0x34: gfx1011
  0x35: gfx1012
  0x36: gfx1030
  0x37: gfx1031
  0x38: gfx1032
  0x39: gfx1033
  0x3d: gfx1035
  0x3e: gfx1034
  0x3f: gfx90a
  0x40: gfx940
  0x41: gfx1100
  0x42: gfx1013
  0x43: gfx1150
  0x44: gfx1103
  0x45: gfx1036
  0x46: gfx1101
  0x47: gfx1102
  0x48: gfx1200
  0x49: gfx1250
  0x4a: gfx1151
  0x4b: gfx941
  0x4c: gfx942
  0x4e: gfx1201
  0x4f: gfx950
  0x51: gfx9-generic
  0x52: gfx10-1-generic
  0x53: gfx10-3-generic
  0x54: gfx11-generic
  0x55: gfx1152
  0x58: gfx1153
  0x59: gfx12-generic
  0x5a: gfx1251
  0x5f: gfx9-4-generic
