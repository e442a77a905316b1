// fusedconv._kernels: Python bindings of the launcher and of CUDA graphs. Pointers and streams
// arrive as integers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda_graph.h"
#include "launch.h"

namespace py = pybind11;
using namespace fusedconv;

namespace {

CUstream as_stream(uintptr_t address) { return reinterpret_cast<CUstream>(address); }

Launch make_launch(std::shared_ptr<Kernel> kernel, std::array<unsigned, 3> grid,
                   std::array<unsigned, 3> block, unsigned shared_bytes, unsigned cluster,
                   bool early, std::string parameters, std::vector<size_t> pointers,
                   std::vector<size_t> tensor_maps) {
  if (parameters.size() > kMostParameterBytes)
    throw std::length_error("fusedconv: a kernel has too many parameters");
  kernel->reserve_shared_memory(shared_bytes);
  return {kernel, grid, block, shared_bytes, cluster, early, parameters, pointers, tensor_maps};
}

// Launches that share one list of addresses.
struct Sequence {
  int device;
  std::vector<Launch> launches;

  void run(uintptr_t stream, const std::vector<uintptr_t>& addresses) const {
    DeviceGuard guard(device);
    for (const Launch& launch : launches) launch(as_stream(stream), addresses);
  }
};

int driver_version() {
  int version;
  check(FC_DRIVER(cuDriverGetVersion)(&version), "asking for the driver's version");
  return version;
}

}  // namespace

PYBIND11_MODULE(_kernels, m) {
  using ReleaseGil = py::call_guard<py::gil_scoped_release>;  // A full queue blocks a launch.
  m.def("driver_version", &driver_version);
  py::class_<Kernel, std::shared_ptr<Kernel>>(m, "Kernel")
      .def(py::init([](int device, const std::string& image, const std::string& name) {
        py::gil_scoped_release release;
        return std::make_shared<Kernel>(device, image, name);
      }));
  py::class_<Launch>(m, "Launch").def(py::init(&make_launch));
  py::class_<Sequence>(m, "Sequence")
      .def(py::init<int, std::vector<Launch>>())
      .def("run", &Sequence::run, ReleaseGil());

  m.def("create_stream", [](int device) { return uintptr_t(create_stream(device)); });
  py::class_<CudaGraph>(m, "CudaGraph")
      .def(py::init([](int device, uintptr_t stream) {
        return std::make_unique<CudaGraph>(device, as_stream(stream));
      }))
      .def("end_capture", &CudaGraph::end_capture, ReleaseGil())
      .def(
          "replay",
          [](const CudaGraph& graph, uintptr_t stream) { graph.replay(as_stream(stream)); },
          ReleaseGil());
}
