// Loads compiled kernels and launches them. Python decides all about a launch but the addresses,
// once for each problem: see fusedconv/backends/cuda/jit/launch.py.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "driver.h"

namespace fusedconv {

// It is never unloaded, since a CUDA graph may hold it.
class Kernel {
 public:
  Kernel(int device, const std::string& image, const std::string& name) : device_(device) {
    DeviceGuard guard(device);
    RelaxedCapture relaxed;
    CUlibrary library;
    check(FC_DRIVER(cuLibraryLoadData)(&library, image.c_str(), nullptr, nullptr, 0, nullptr,
                                       nullptr, 0),
          "loading a kernel");
    check(FC_DRIVER(cuLibraryGetKernel)(&handle_, library, name.c_str()), "finding a kernel");
    CUfunction loaded;  // Now, and not in the first launch.
    check(FC_DRIVER(cuKernelGetFunction)(&loaded, handle_), "loading a kernel");
  }

  // Call it with the GIL.
  void reserve_shared_memory(int bytes) {
    if (bytes <= reserved_) return;
    DeviceGuard guard(device_);
    RelaxedCapture relaxed;
    check(FC_DRIVER(cuKernelSetAttribute)(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes,
                                          handle_, device_),
          "reserving shared memory");
    reserved_ = bytes;
  }

  CUfunction function() const { return reinterpret_cast<CUfunction>(handle_); }

 private:
  int device_, reserved_ = 0;
  CUkernel handle_;
};

// What a pointer holds until the launch: which of the call's addresses it is, counted from 1, and
// how many bytes further it points. It stays null where that address is.
struct PointerRecipe {
  uint64_t offset : 56, argument : 8;

  void* resolve(const std::vector<uintptr_t>& addresses) const {
    const uintptr_t base = argument == 0 ? 0 : addresses.at(argument - 1);
    return reinterpret_cast<void*>(base == 0 ? 0 : base + offset);
  }
};

// What a tensor map of 16-bit elements holds until the launch.
struct TensorMapRecipe {
  PointerRecipe data;
  cuuint64_t strides[4];  // In bytes. All go from the innermost on, and these leave that one out.
  cuuint32_t sizes[5], box[5], steps[5];
  int lower[2], upper[2];          // The corners of the windows' bounding box.
  cuuint32_t rank, window_pixels;  // The last is 0 for plain tiles, and else asks for im2col.
  cuuint32_t swizzle;              // The bytes of a row in shared memory: 32, 64 or 128.

  void encode(CUtensorMap* map, void* address) const {
    constexpr auto kType = CU_TENSOR_MAP_DATA_TYPE_UINT16;
    constexpr auto kPlain = CU_TENSOR_MAP_INTERLEAVE_NONE;
    constexpr auto kZeros = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
    const auto mode = swizzle == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                      : swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                      : CU_TENSOR_MAP_SWIZZLE_32B;
    // L2 must not fetch the channels beside a narrow slice.
    const auto fetch = sizes[0] >= 64 || strides[0] == 2 * sizes[0]
                           ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                           : CU_TENSOR_MAP_L2_PROMOTION_NONE;
    const cuuint64_t wide[] = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
    check(window_pixels == 0
              ? FC_DRIVER(cuTensorMapEncodeTiled)(map, kType, rank, address, wide, strides, box,
                                                  steps, kPlain, mode, fetch, kZeros)
              : FC_DRIVER(cuTensorMapEncodeIm2col)(map, kType, rank, address, wide, strides, lower,
                                                   upper, box[0], window_pixels, steps, kPlain,
                                                   mode, fetch, kZeros),
          "describing a tensor");
  }
};
static_assert(sizeof(TensorMapRecipe) <= sizeof(CUtensorMap));

constexpr size_t kMostParameterBytes = 4096;

struct Launch {
  std::shared_ptr<Kernel> kernel;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes, cluster;
  bool early;              // It may begin while the kernel before it is ending.
  std::string parameters;  // The kernel's one argument, with recipes at these two sets of offsets.
  std::vector<size_t> pointers, tensor_maps;

  void operator()(CUstream stream, const std::vector<uintptr_t>& addresses) const {
    alignas(CUtensorMap) char filled[kMostParameterBytes];
    std::memcpy(filled, parameters.data(), parameters.size());
    for (const size_t at : pointers) {
      const void* address = recipe_at<PointerRecipe>(at).resolve(addresses);
      std::memcpy(filled + at, &address, sizeof(address));
    }
    for (const size_t at : tensor_maps) {
      const auto recipe = recipe_at<TensorMapRecipe>(at);
      void* address = recipe.data.resolve(addresses);
      std::memset(filled + at, 0, sizeof(CUtensorMap));
      if (address != nullptr) recipe.encode(reinterpret_cast<CUtensorMap*>(filled + at), address);
    }

    CUlaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (early) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      attributes[count++].value.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster > 1) {
      attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attributes[count++].value.clusterDim = {cluster, 1, 1};
    }
    const CUlaunchConfig config{grid[0],  grid[1],      grid[2], block[0],   block[1],
                                block[2], shared_bytes, stream,  attributes, count};
    void* arguments[] = {filled};
    check(FC_DRIVER(cuLaunchKernelEx)(&config, kernel->function(), arguments, nullptr),
          "launching a kernel");
  }

 private:
  template <class Recipe>
  Recipe recipe_at(size_t at) const {
    Recipe recipe;
    std::memcpy(&recipe, parameters.data() + at, sizeof(recipe));
    return recipe;
  }
};

}  // namespace fusedconv
