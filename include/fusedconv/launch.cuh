// Lets a kernel begin while the one before it is ending, on GPUs that can do that.
#pragma once

namespace fusedconv {

// A kernel that is launched early must call this before it touches global memory, and must not use
// __ldg, which the compiler may move ahead of it.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace fusedconv
