// Calls into NVIDIA's driver. It is found at run time, so that one build loads on a machine without
// a GPU, and serves a PyTorch of any CUDA release.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace fusedconv {

inline void* driver_symbol(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* symbol = driver == nullptr ? nullptr : dlsym(driver, name);
  if (symbol != nullptr) return symbol;
  throw std::runtime_error(std::string("fusedconv: no NVIDIA driver with ") + name +
                           " is installed");
}

// cuda.h turns some names into their current versions, which the second macro sees.
#define FC_DRIVER(name) FC_DRIVER_VERSIONED(name)
#define FC_DRIVER_VERSIONED(name)                                                      \
  ([] {                                                                                \
    static const auto found = reinterpret_cast<decltype(name)*>(driver_symbol(#name)); \
    return found;                                                                      \
  }())

inline void check(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* text = "unknown error";
  FC_DRIVER(cuGetErrorString)(status, &text);
  throw std::runtime_error(std::string("fusedconv: ") + what + ": " +
                           (text ? text : "unknown error"));
}

// Makes a context of `device` current for a scope, unless one is.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    CUdevice current;
    switched_ = FC_DRIVER(cuCtxGetDevice)(&current) != CUDA_SUCCESS || current != device;
    if (switched_) check(FC_DRIVER(cuCtxPushCurrent)(primary_context(device)), "choosing a GPU");
  }
  ~DeviceGuard() {
    CUcontext ours;
    if (switched_) FC_DRIVER(cuCtxPopCurrent)(&ours);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  // The one that PyTorch uses. It is never released.
  static CUcontext primary_context(int device) {
    static std::mutex mutex;
    static std::map<int, CUcontext> contexts;
    std::lock_guard lock(mutex);
    CUcontext& context = contexts[device];
    if (context == nullptr)
      check(FC_DRIVER(cuDevicePrimaryCtxRetain)(&context, device), "opening a GPU");
    return context;
  }

  bool switched_;
};

// Permits calls that would otherwise invalidate a CUDA graph capture in progress.
class RelaxedCapture {
 public:
  RelaxedCapture() { FC_DRIVER(cuThreadExchangeStreamCaptureMode)(&mode_); }
  ~RelaxedCapture() { FC_DRIVER(cuThreadExchangeStreamCaptureMode)(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace fusedconv
