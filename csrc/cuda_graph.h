// Captures launches as a CUDA graph and replays them.
//
// PyTorch's own class would do, but that it puts the random generator of every thread into capture
// mode, and leaves it there when a capture fails.
#pragma once

#include "driver.h"

namespace fusedconv {

// One that nothing else uses, unlike those of PyTorch's pool. It is never destroyed.
inline CUstream create_stream(int device) {
  DeviceGuard guard(device);
  RelaxedCapture relaxed;
  CUstream stream;
  check(FC_DRIVER(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return stream;
}

class CudaGraph {
 public:
  // Relaxed, so that other threads may go on allocating and waiting for their streams.
  CudaGraph(int device, CUstream captured) : device_(device), captured_(captured) {
    DeviceGuard guard(device_);
    check(FC_DRIVER(cuStreamBeginCapture)(captured_, CU_STREAM_CAPTURE_MODE_RELAXED),
          "starting a capture");
  }
  ~CudaGraph() {
    if (instance_ == nullptr) return;
    RelaxedCapture relaxed;
    FC_DRIVER(cuGraphExecDestroy)(instance_);  // The driver waits for replays in flight by itself.
  }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;

  void end_capture() {
    DeviceGuard guard(device_);
    RelaxedCapture relaxed;
    CUgraph graph;
    check(FC_DRIVER(cuStreamEndCapture)(captured_, &graph), "ending a capture");
    const CUresult status = FC_DRIVER(cuGraphInstantiateWithFlags)(&instance_, graph, 0);
    FC_DRIVER(cuGraphDestroy)(graph);
    check(status, "instantiating a graph");
  }

  void replay(CUstream stream) const {
    DeviceGuard guard(device_);
    check(FC_DRIVER(cuGraphLaunch)(instance_, stream), "replaying a graph");
  }

 private:
  int device_;
  CUstream captured_;
  CUgraphExec instance_ = nullptr;
};

}  // namespace fusedconv
