// fusedconv._cudnn: Python bindings of the cuDNN plans. Pointers and streams arrive as integers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "conv_plan.h"

namespace py = pybind11;
using namespace fusedconv;
using namespace pybind11::literals;

namespace {

using Shape = std::vector<int64_t>;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

ConvGraph make_graph(int device, int direction, int dtype, bool channels_last, Shape x,
                     Shape weight, Shape y, Shape stride, Shape padding, Shape padding_after,
                     Shape dilation, int64_t x_pitch, int64_t residual_pitch, int64_t y_pitch,
                     bool scale, bool residual, bool bias, std::optional<int> mask, int act,
                     double alpha) {
  const auto mask_dtype = mask ? std::optional(DType(*mask)) : std::nullopt;
  return {device,
          Direction(direction),
          DType(dtype),
          channels_last,
          x,
          weight,
          y,
          stride,
          padding,
          padding_after,
          dilation,
          x_pitch,
          residual_pitch,
          y_pitch,
          scale,
          residual,
          bias,
          mask_dtype,
          Act(act),
          alpha};
}

void execute(ConvPlan& plan, uintptr_t stream, uintptr_t x, uintptr_t weight, uintptr_t scale,
             uintptr_t residual, uintptr_t bias, uintptr_t mask, uintptr_t y, uintptr_t workspace) {
  const auto at = [](uintptr_t address) { return reinterpret_cast<void*>(address); };
  plan.execute(reinterpret_cast<CUstream>(stream), {at(x), at(weight), at(scale), at(residual),
                                                    at(bias), at(mask), at(y), at(workspace)});
}

}  // namespace

PYBIND11_MODULE(_cudnn, m) {
  bind_cudnn();
  m.attr("frontend_version") = cudnn_frontend_version();
  m.def("runtime_version", &cudnn_runtime_version);
  m.def("newest_device", &cudnn_newest_device);

  py::register_exception<Unsupported>(m, "Unsupported", PyExc_RuntimeError);

  py::class_<ConvGraph>(m, "ConvGraph")
      .def(py::init(&make_graph), py::kw_only(), "device"_a, "direction"_a, "dtype"_a,
           "channels_last"_a, "x"_a, "weight"_a, "y"_a, "stride"_a, "padding"_a, "padding_after"_a,
           "dilation"_a, "x_pitch"_a, "residual_pitch"_a, "y_pitch"_a, "scale"_a, "residual"_a,
           "bias"_a, "mask"_a, "act"_a, "alpha"_a);

  py::class_<EngineConfig>(m, "EngineConfig")
      .def_readonly("engine", &EngineConfig::engine)
      .def_readonly("knobs", &EngineConfig::knobs)
      .def_readonly("tensor_core", &EngineConfig::tensor_core)
      .def_readonly("nondeterministic", &EngineConfig::nondeterministic)
      .def_readonly("compiled_at_run_time", &EngineConfig::compiled_at_run_time)
      .def_readonly("transforms", &EngineConfig::transforms)
      .def_readonly("narrows", &EngineConfig::narrows);

  m.def("set_graph_owner_holds_plans", &set_graph_owner_holds_plans);
  m.def("suggest_engines", &suggest_engines, ReleaseGil());

  py::class_<ConvPlan, std::shared_ptr<ConvPlan>>(m, "ConvPlan")
      .def(py::init([](const ConvGraph& graph, int64_t engine, const Knobs& knobs) {
        py::gil_scoped_release release;
        return std::make_shared<ConvPlan>(graph, engine, knobs);
      }))
      .def_property_readonly("workspace_bytes", &ConvPlan::workspace_bytes)
      .def("execute", &execute, ReleaseGil());
}
