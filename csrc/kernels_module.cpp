// fusedconv._kernels: Python bindings of the kernels. Pointers, streams and enums arrive as
// integers, and each function's first two arguments are the device and the stream.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "fusedconv/cuda_graph.h"
#include "fusedconv/fold.h"
#include "fusedconv/hopper/conv.h"
#include "fusedconv/kernels.h"
#include "fusedconv/runtime.h"
#include "fusedconv/upfirdn2d.h"

namespace py = pybind11;
using namespace fusedconv;

namespace {

using Address = uintptr_t;
using ExtentArg = std::tuple<int64_t, int64_t, int64_t>;
using ActivationArg = std::tuple<int, double, double, std::optional<double>, bool>;
using OperandArg = std::pair<Address, int>;
using BiasGradArg = std::tuple<Address, Address, int>;
using Shape = std::array<int64_t, 4>;
using AxisArg = std::array<int, 6>;
using Pair = std::array<int, 2>;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Extent from(const ExtentArg& arg) { return {std::get<0>(arg), std::get<1>(arg), std::get<2>(arg)}; }
Operand from(const OperandArg& arg) { return {at(arg.first), DType(arg.second)}; }
BiasGrad from(const BiasGradArg& arg) {
  return {at(std::get<0>(arg)), at(std::get<1>(arg)), DType(std::get<2>(arg))};
}
Activation from(const ActivationArg& arg) {
  const auto& [act, alpha, gain, clamp, passes_at_limit] = arg;
  return {Act(act), alpha, gain, clamp.value_or(-1), passes_at_limit};
}

template <class Params>
void run(void (*launch)(const Params&, cudaStream_t), int device, Address stream,
         const Params& params) {
  py::gil_scoped_release release;  // A launch blocks while the GPU's queue is full.
  DeviceGuard guard(device);
  launch(params, at<CUstream_st>(stream));
}

void epilogue(int device, Address stream, int dtype, ExtentArg extent, ActivationArg activation,
              Address x, Address y, Address slopes, OperandArg bias, OperandArg scale,
              OperandArg residual, OperandArg mask, bool mask_gates) {
  run(launch_epilogue, device, stream,
      {DType(dtype), from(extent), from(activation), at(x), at(y), at<uint8_t>(slopes), from(bias),
       from(scale), from(residual), from(mask), mask_gates});
}

// Everything but the pointers, so that Python converts it once for each problem.
EpilogueParams describe_bias_act(int dtype, ExtentArg extent, ActivationArg activation,
                                 int bias_dtype) {
  EpilogueParams params{DType(dtype), from(extent), from(activation)};
  params.bias.dtype = DType(bias_dtype);
  return params;
}

void bias_act(int device, Address stream, EpilogueParams params, Address x, Address bias,
              Address y) {
  params.x = at(x);
  params.bias.data = at(bias);
  params.y = at(y);
  run(launch_epilogue, device, stream, params);
}

void activation_grad(int device, Address stream, int dtype, ExtentArg extent,
                     ActivationArg activation, Address dy, Address saved, OperandArg bias,
                     Address dx, BiasGradArg dbias) {
  run(launch_activation_grad, device, stream,
      {DType(dtype), from(extent), from(activation), at(dy), at(saved), from(bias), at(dx),
       from(dbias)});
}

void epilogue_grad(int device, Address stream, int dtype, ExtentArg extent, Address dy, Address y,
                   OperandArg mask, OperandArg scale, Address dconv, Address dresidual,
                   BiasGradArg dbias) {
  run(launch_epilogue_grad, device, stream,
      {DType(dtype), from(extent), at(dy), at(y), from(mask), from(scale), at(dconv), at(dresidual),
       from(dbias)});
}

// `p` has BatchNormParams' pointers, in its order.
void batch_norm(int device, Address stream, int dtype, ExtentArg extent, ActivationArg activation,
                std::array<Address, 14> p, int64_t moment_rows, double momentum, double eps) {
  run(launch_batch_norm, device, stream,
      {DType(dtype), from(extent), from(activation), at(p[0]),  at(p[1]),
       at(p[2]),     at(p[3]),     at(p[4]),         at(p[5]),  at(p[6]),
       at(p[7]),     at(p[8]),     at<double>(p[9]), at(p[10]), at(p[11]),
       at(p[12]),    at(p[13]),    moment_rows,      momentum,  eps});
}

// `p` has BatchNormGradParams' pointers, in its order.
void batch_norm_grad(int device, Address stream, int dtype, ExtentArg extent,
                     ActivationArg activation, std::array<Address, 9> p) {
  run(launch_batch_norm_grad, device, stream,
      {DType(dtype), from(extent), from(activation), at(p[0]), at(p[1]), at(p[2]), at(p[3]),
       at(p[4]), at(p[5]), at(p[6]), at(p[7]), at(p[8])});
}

// The array has WeightCopy's pointers, in its order.
using WeightCopyArg = std::tuple<int, int, Shape, Shape, Shape, std::array<Address, 8>, float>;

void weight_copies(int device, Address stream, const std::vector<WeightCopyArg>& arguments) {
  std::vector<WeightCopy> copies;
  for (const auto& [from_dtype, to_dtype, shape, from_strides, to_strides, p, eps] : arguments) {
    copies.push_back({DType(from_dtype), DType(to_dtype), shape, from_strides, to_strides, at(p[0]),
                      at(p[1]), at<float>(p[2]), at<float>(p[3]), at<float>(p[4]), at<float>(p[5]),
                      at<float>(p[6]), at(p[7]), eps});
  }
  run(launch_weight_copies, device, stream, copies);
}

RefoldParams describe_refold(Address watched, int watched_count, Address jobs, int job_count,
                             Address changed, Address overflowed) {
  return {at<WatchedTensor>(watched), watched_count, at<FoldJob>(jobs), job_count, at<int>(changed),
          at<int>(overflowed),        false};
}

void refold(int device, Address stream, RefoldParams params, bool force) {
  params.force = force;
  run(launch_refold, device, stream, params);
}

int64_t count_partial_sums(int device, int dtype, ExtentArg extent) {
  DeviceGuard guard(device);
  return partial_sums_count(DType(dtype), from(extent));
}

template <auto launch>
void max_pool(int device, Address stream, int dtype, Address x, Address y, Address taps,
              int64_t batch, int channels, Pair in, Pair out, Pair kernel, Pair stride, Pair pad) {
  run(launch, device, stream,
      {DType(dtype), at(x), at(y), at<uint8_t>(taps), batch, channels, in[0], in[1], out[0], out[1],
       kernel[0], kernel[1], stride[0], stride[1], pad[0], pad[1]});
}

void pad_channels(int device, Address stream, int x_dtype, int y_dtype, Address x, Address y,
                  Shape shape, Shape strides) {
  run(launch_pad_channels, device, stream,
      {DType(x_dtype), DType(y_dtype), at(x), at(y), shape[0], shape[1], shape[2], shape[3],
       strides[0], strides[1], strides[2], strides[3]});
}

// Everything but the pointers, so that Python converts it once for each problem.
UpfirdnParams describe_upfirdn2d(int dtype, int64_t batch, int64_t channels, AxisArg rows,
                                 AxisArg columns, Shape x_strides, Shape y_strides, bool separable,
                                 bool correlate, double gain) {
  const auto axis = [](const AxisArg& a) { return Axis{a[0], a[1], a[2], a[3], a[4], a[5]}; };
  const auto strides = [](const Shape& s) { return Strides{s[0], s[1], s[2], s[3]}; };
  return {DType(dtype),
          nullptr,
          nullptr,
          nullptr,
          batch,
          channels,
          axis(rows),
          axis(columns),
          strides(x_strides),
          strides(y_strides),
          separable,
          correlate,
          gain};
}

void upfirdn2d(int device, Address stream, UpfirdnParams params, Address x, Address filter,
               Address y) {
  params.x = at(x);
  params.filter = at(filter);
  params.y = at(y);
  run(launch_upfirdn2d, device, stream, params);
}

using SourceArg = std::tuple<int, Pair, Pair, Pair, Pair, Pair>;

hopper::Conv describe_hopper_conv(int dtype, int batch, int filters, Pair size, SourceArg main,
                                  SourceArg shortcut, bool relu, int masking, int next_filters,
                                  bool next_relu, int tiling, bool from_start, int x_dtype,
                                  std::array<int, 4> x_strides, bool pooled) {
  const auto source = [](auto... fields) { return hopper::Source{fields...}; };
  return {DType(dtype),
          batch,
          filters,
          size,
          std::apply(source, main),
          std::apply(source, shortcut),
          relu,
          hopper::Masking(masking),
          next_filters,
          next_relu,
          tiling,
          from_start,
          DType(x_dtype),
          x_strides,
          pooled};
}

// `p` has hopper::Operands' pointers, in its order.
template <auto launch>
void hopper_conv(int device, const hopper::Conv& conv, Address stream, std::array<Address, 13> p) {
  py::gil_scoped_release release;
  DeviceGuard guard(device);
  launch(conv, std::apply([](auto... address) { return hopper::Operands{at(address)...}; }, p),
         at<CUstream_st>(stream));
}

int count_moment_rows(int device, const hopper::Conv& conv) {
  DeviceGuard guard(device);
  return hopper::wide_moment_rows(conv);
}

bool runs_on(int device) {
  DeviceGuard guard(device);
  RelaxedCapture relaxed;
  return kernels_run_here();
}

}  // namespace

PYBIND11_MODULE(_kernels, m) {
  m.attr("cuda_version") = CUDART_VERSION;
  m.attr("architectures") = FUSEDCONV_ARCHITECTURES;
  m.def("runs_on", &runs_on);
  m.def("epilogue", &epilogue);
  py::class_<EpilogueParams>(m, "BiasActParams").def(py::init(&describe_bias_act));
  m.def("bias_act", &bias_act);
  m.def("activation_grad", &activation_grad);
  m.def("epilogue_grad", &epilogue_grad);
  m.def("batch_norm", &batch_norm);
  m.def("batch_norm_grad", &batch_norm_grad);
  m.def("partial_sums_count", &count_partial_sums);
  m.def("weight_copies", &weight_copies);
  py::class_<RefoldParams>(m, "RefoldParams").def(py::init(&describe_refold));
  m.def("refold", &refold);
  m.def("max_pool", &max_pool<launch_max_pool>);
  m.def("max_pool_grad", &max_pool<launch_max_pool_grad>);
  m.def("pad_channels", &pad_channels);
  py::class_<UpfirdnParams>(m, "UpfirdnParams").def(py::init(&describe_upfirdn2d));
  m.def("upfirdn2d", &upfirdn2d);
  py::class_<hopper::Conv>(m, "HopperConv")
      .def(py::init(&describe_hopper_conv), py::arg("dtype"), py::arg("batch"), py::arg("filters"),
           py::arg("size"), py::arg("main"), py::arg("shortcut"), py::arg("relu"),
           py::arg("masking"), py::arg("next_filters"), py::arg("next_relu"), py::arg("tiling"),
           py::arg("from_start"), py::arg("x_dtype"), py::arg("x_strides"), py::arg("pooled"));
  m.def("wide_conv", &hopper_conv<hopper::launch_wide>);
  m.def("wide_moment_rows", &count_moment_rows);
  m.def("cluster_conv", &hopper_conv<hopper::launch_cluster>);
  m.def("halo_conv", &hopper_conv<hopper::launch_halo>);
  m.def("stem_conv", &hopper_conv<hopper::launch_stem>);

  using ReleaseGil = py::call_guard<py::gil_scoped_release>;
  m.def("create_stream", [](int device) { return Address(create_stream(device)); });
  py::class_<CudaGraph>(m, "CudaGraph")
      .def(py::init([](int device, Address stream) {
        return std::make_unique<CudaGraph>(device, at<CUstream_st>(stream));
      }))
      .def("end_capture", &CudaGraph::end_capture, ReleaseGil())
      .def(
          "replay",
          [](const CudaGraph& graph, Address stream) { graph.replay(at<CUstream_st>(stream)); },
          ReleaseGil());
}
