// Captures launches as a CUDA graph and replays them.
//
// PyTorch's own class would do, but that it puts the random generator of every thread into capture
// mode, and leaves it there when a capture fails.
#pragma once

#include "fusedconv/runtime.h"

namespace fusedconv {

// One that nothing else uses, unlike those of PyTorch's pool. It is never destroyed.
inline cudaStream_t create_stream(int device) {
  DeviceGuard guard(device);
  RelaxedCapture relaxed;
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return stream;
}

class CudaGraph {
 public:
  // Relaxed, so that other threads may go on allocating and waiting for their streams.
  CudaGraph(int device, cudaStream_t captured) : device_(device), captured_(captured) {
    DeviceGuard guard(device_);
    check(cudaStreamBeginCapture(captured_, cudaStreamCaptureModeRelaxed), "starting a capture");
  }
  ~CudaGraph() {
    if (instance_ == nullptr) return;
    RelaxedCapture relaxed;
    cudaGraphExecDestroy(instance_);  // The driver waits for replays in flight by itself.
  }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;

  void end_capture() {
    DeviceGuard guard(device_);
    RelaxedCapture relaxed;
    cudaGraph_t graph;
    check(cudaStreamEndCapture(captured_, &graph), "ending a capture");
    const cudaError_t status = cudaGraphInstantiate(&instance_, graph, 0);
    cudaGraphDestroy(graph);
    check(status, "instantiating a graph");
  }

  void replay(cudaStream_t stream) const {
    DeviceGuard guard(device_);
    check(cudaGraphLaunch(instance_, stream), "replaying a graph");
  }

 private:
  int device_;
  cudaStream_t captured_;
  cudaGraphExec_t instance_ = nullptr;
};

}  // namespace fusedconv
