// What NVRTC knows without being told. g++ reads this before a kernel's source.
#pragma once
#include <string.h>

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
