#include "conv_plan.h"

// With this the module links no NVIDIA library, and so serves a PyTorch of any CUDA release.
#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "driver.h"

static_assert(CUDNN_FRONTEND_VERSION >= 12800, "fusedconv needs cuDNN frontend 1.28 or later");

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace fusedconv {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;
using Shape = std::vector<int64_t>;

// In the order of ConvPlan::Pointers.
enum Uid : int64_t { kX = 1, kWeight, kScale, kResidual, kBias, kMask, kY };

using fusedconv::check;

void check(cudnnStatus_t status, const char* what) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("fusedconv: ") + what + ": " +
                           fe::detail::get_error_string(status));
}

void require(fe::error_t status) {
  if (status.is_bad()) throw Unsupported("fusedconv: cuDNN: " + status.get_message());
}

void require(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw Unsupported(std::string("fusedconv: cuDNN: ") + fe::detail::get_error_string(status));
}

// A thread keeps one handle a device and hands it on when it ends. None is ever destroyed: at exit
// the driver may be gone first.
class ThreadHandles {
 public:
  ~ThreadHandles() {
    std::lock_guard lock(pool().mutex);
    pool().idle.insert(held_.begin(), held_.end());
  }

  cudnnHandle_t get(int device) {
    cudnnHandle_t& handle = held_[device];
    if (handle == nullptr) handle = acquire(device);
    return handle;
  }

 private:
  struct Pool {
    std::mutex mutex;
    std::multimap<int, cudnnHandle_t> idle;
  };

  static Pool& pool() {
    static Pool* shared = new Pool;
    return *shared;
  }

  static cudnnHandle_t acquire(int device) {
    std::lock_guard lock(pool().mutex);
    auto idle = pool().idle.extract(device);
    cudnnHandle_t handle = idle ? idle.mapped() : nullptr;
    if (handle == nullptr) {
      RelaxedCapture relaxed;
      check(fe::detail::create_handle(&handle), "cudnnCreate");
    }
    return handle;
  }

  std::map<int, cudnnHandle_t> held_;
};

cudnnHandle_t handle_for(int device, CUstream stream) {
  thread_local ThreadHandles handles;
  cudnnHandle_t handle = handles.get(device);
  check(fe::detail::set_stream(handle, stream), "cudnnSetStream");
  return handle;
}

fe::DataType_t to_cudnn(DType dtype) {
  switch (dtype) {
    case DType::kHalf:
      return fe::DataType_t::HALF;
    case DType::kBFloat16:
      return fe::DataType_t::BFLOAT16;
    case DType::kFloat:
      return fe::DataType_t::FLOAT;
    case DType::kInt8:
      return fe::DataType_t::INT8;
    default:
      throw Unsupported("fusedconv: no cuDNN graph for this dtype");
  }
}

fe::graph::Pointwise_attributes pointwise(fe::PointwiseMode_t mode) {
  return fe::graph::Pointwise_attributes().set_mode(mode);
}

fe::graph::Pointwise_attributes to_cudnn(Act act, double alpha) {
  using Mode = fe::PointwiseMode_t;
  switch (act) {
    case Act::kRelu:
      return pointwise(Mode::RELU_FWD);
    case Act::kLeakyRelu:
      return pointwise(Mode::RELU_FWD).set_relu_lower_clip_slope(static_cast<float>(alpha));
    case Act::kSwish:
      return pointwise(Mode::SWISH_FWD);
    case Act::kTanh:
      return pointwise(Mode::TANH_FWD);
    case Act::kSigmoid:
      return pointwise(Mode::SIGMOID_FWD);
    case Act::kElu:
      return pointwise(Mode::ELU_FWD);
    case Act::kSoftplus:
      return pointwise(Mode::SOFTPLUS_FWD);
    case Act::kGelu:
      return pointwise(Mode::GELU_FWD);
    default:
      throw Unsupported("fusedconv: cuDNN has no such activation");
  }
}

class Graph : public fe::graph::Graph {
 public:
  explicit Graph(const ConvGraph& g) : channels_last_(g.channels_last) {
    set_io_data_type(to_cudnn(g.dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    Tensor y = convolve(g, input(kX, g.x, g.dtype, g.x_pitch), input(kWeight, g.weight, g.dtype));
    const auto combine = [&](fe::PointwiseMode_t mode, Uid uid, const Shape& shape, DType dtype) {
      const Tensor other = input(uid, shape, dtype, uid == kResidual ? g.residual_pitch : 0);
      y = pointwise(with_shape(y, g.y), other, fusedconv::pointwise(mode));
    };
    Shape per_channel(g.y.size(), 1);
    per_channel[1] = g.y[1];
    if (g.scale) combine(fe::PointwiseMode_t::MUL, kScale, per_channel, g.dtype);
    // The precompiled engines match only if the residual comes before the bias.
    if (g.residual) combine(fe::PointwiseMode_t::ADD, kResidual, g.y, g.dtype);
    if (g.bias) combine(fe::PointwiseMode_t::ADD, kBias, per_channel, g.dtype);
    if (g.mask) combine(fe::PointwiseMode_t::MUL, kMask, g.y, *g.mask);
    if (g.act != Act::kLinear) y = pointwise(with_shape(y, g.y), to_cudnn(g.act, g.alpha));
    with_shape(y, g.y, g.y_pitch)->set_output(true).set_uid(kY);
    uids_.push_back(kY);
    std::sort(uids_.begin(), uids_.end());
    require(validate());
    require(build_operation_graph(handle_for(g.device, nullptr)));
  }

  // cuDNN reports "no engine" as an error.
  fe::EngineConfigList suggestions() const {
    fe::EngineConfigList configs;
    require(fe::detail::query_cudnn_heuristics_impl(operation_graph, configs, {fe::HeurMode_t::A},
                                                    context.get_target_sm_count()));
    return configs;
  }

  fe::ManagedOpaqueDescriptor config_of(int64_t id, const Knobs& knobs) const {
    fe::detail::backend_descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    require(fe::detail::create_engine(engine, id, operation_graph->get_raw_desc()));
    std::vector<fe::detail::backend_descriptor> choices;
    for (const auto& [knob, value] : knobs) {
      const auto type = static_cast<cudnnBackendKnobType_t>(knob);
      const auto choice = choices.emplace_back(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR).get_ptr();
      require(fe::detail::set_attribute(choice, CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE,
                                        CUDNN_TYPE_KNOB_TYPE, 1, &type));
      require(fe::detail::set_attribute(choice, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64,
                                        1, &value));
      require(fe::detail::finalize(choice));
    }
    auto config = fe::make_shared_backend_pointer(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    require(fe::detail::create_engine_config(config, engine, choices));
    return config;
  }

  std::shared_ptr<fe::ExecutionPlan> build_plan(const fe::ManagedOpaqueDescriptor& config) {
    const int64_t index = add(config);
    require(build_plan_at_index(index));
    return plans.execution_plans[index];
  }

  // Those of the operands and the result, sorted.
  const std::vector<int64_t>& uids() const { return uids_; }

  EngineConfig describe(const fe::ManagedOpaqueDescriptor& descriptor) {
    EngineConfig config{};
    std::vector<std::pair<cudnnBackendKnobType_t, int64_t>> knobs;
    require(fe::detail::get_engine_id_and_knobs(descriptor, config.engine, knobs));
    config.knobs.assign(knobs.begin(), knobs.end());
    std::sort(config.knobs.begin(), config.knobs.end());

    const int64_t index = add(descriptor);
    using Note = fe::NumericalNote_t;
    const auto has = [](const auto& notes, auto note) {
      return std::find(notes.begin(), notes.end(), note) != notes.end();
    };
    const auto& notes = plans.numeric_notes[index];
    config.tensor_core = has(notes, Note::TENSOR_CORE);
    config.nondeterministic = has(notes, Note::NONDETERMINISTIC);
    config.transforms = has(notes, Note::FFT) || has(notes, Note::WINOGRAD);
    config.narrows =
        has(notes, Note::DOWN_CONVERT_INPUTS) || has(notes, Note::REDUCED_PRECISION_REDUCTION);
    config.compiled_at_run_time =
        has(plans.behavior_notes[index], fe::BehaviorNote_t::RUNTIME_COMPILATION);
    return config;
  }

 private:
  int64_t add(const fe::ManagedOpaqueDescriptor& config) {
    plans.enqueue_engine_configs({config});
    require(plans.query_properties());
    return get_execution_plan_count() - 1;
  }

  Tensor convolve(const ConvGraph& g, const Tensor& first, const Tensor& second) {
    const auto window = [&](auto attributes) {
      return attributes.set_stride(g.stride)
          .set_pre_padding(g.padding)
          .set_post_padding(g.padding_after)
          .set_dilation(g.dilation);
    };
    if (g.direction == Direction::kDataGrad)
      return conv_dgrad(first, second, window(fe::graph::Conv_dgrad_attributes()));
    if (g.direction == Direction::kWeightGrad)
      return conv_wgrad(second, first, window(fe::graph::Conv_wgrad_attributes()));
    return conv_fprop(first, second, window(fe::graph::Conv_fprop_attributes()));
  }

  Tensor with_shape(Tensor tensor, const Shape& shape, int64_t pitch = 0) const {
    Shape strides(shape.size(), 1);
    int64_t extent = !channels_last_ ? 1 : pitch ? pitch : shape[1];
    for (int dim = shape.size() - 1; dim >= 0; --dim) {
      if (channels_last_ && dim == 1) continue;
      strides[dim] = extent;
      extent *= shape[dim];
    }
    tensor->set_dim(shape).set_stride(strides);
    return tensor;
  }

  Tensor input(Uid uid, const Shape& shape, DType dtype, int64_t pitch = 0) {
    uids_.push_back(uid);
    const auto attributes =
        fe::graph::Tensor_attributes().set_uid(uid).set_data_type(to_cudnn(dtype));
    return with_shape(tensor(attributes), shape, pitch);
  }

  bool channels_last_;
  std::vector<int64_t> uids_;
};

// A CUDA graph refers to a plan's GPU code without owning it, and never says when it is done.
void keep_forever(std::shared_ptr<ConvPlan> plan) {
  new std::shared_ptr<ConvPlan>(std::move(plan));
}

thread_local bool graph_owner_holds_plans = false;

}  // namespace

void bind_cudnn() {
  fe::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);
  if (fe::cudnn_dlhandle == nullptr) throw std::runtime_error("PyTorch has not loaded cuDNN 9");
}

void set_graph_owner_holds_plans(bool holds) { graph_owner_holds_plans = holds; }

std::vector<EngineConfig> suggest_engines(const ConvGraph& description) {
  DeviceGuard guard(description.device);
  RelaxedCapture relaxed;
  std::vector<EngineConfig> configs;
  try {
    Graph graph(description);
    for (const auto& config : graph.suggestions()) configs.push_back(graph.describe(config));
  } catch (const Unsupported&) {
  }
  return configs;
}

struct ConvPlan::State {
  explicit State(const ConvGraph& description) : graph(description), device(description.device) {}

  Graph graph;
  int device;
  std::shared_ptr<fe::ExecutionPlan> plan;
  bool captured = false;
  std::mutex mutex;  // cuDNN does not promise that two threads may execute one plan.
};

ConvPlan::ConvPlan(const ConvGraph& description, int64_t engine, const Knobs& knobs) {
  DeviceGuard guard(description.device);
  RelaxedCapture relaxed;
  state_ = std::make_unique<State>(description);
  state_->plan = state_->graph.build_plan(state_->graph.config_of(engine, knobs));
}

ConvPlan::~ConvPlan() {
  RelaxedCapture relaxed;
  state_.reset();
}

int64_t ConvPlan::workspace_bytes() const { return state_->plan->getWorkspaceSize(); }

void ConvPlan::execute(CUstream stream, const Pointers& p) {
  void* sorted[kY];
  size_t count = 0;
  for (void* pointer : {p.x, p.weight, p.scale, p.residual, p.bias, p.mask, p.y}) {
    // A misaligned pointer can kill the CUDA context.
    if (reinterpret_cast<uintptr_t>(pointer) % 16 != 0) {
      throw std::invalid_argument("fusedconv: cuDNN needs 16-byte aligned tensors");
    }
    if (pointer != nullptr) sorted[count++] = pointer;
  }
  const std::vector<int64_t>& uids = state_->graph.uids();
  if (count != uids.size()) throw std::invalid_argument("fusedconv: the plan has other operands");
  DeviceGuard guard(state_->device);
  cudnnHandle_t handle = handle_for(state_->device, stream);
  std::lock_guard lock(state_->mutex);
  if (!state_->captured && !graph_owner_holds_plans) {
    CUstreamCaptureStatus status;
    check(FC_DRIVER(cuStreamIsCapturing)(stream, &status), "cuStreamIsCapturing");
    state_->captured = status != CU_STREAM_CAPTURE_STATUS_NONE;
    if (state_->captured) keep_forever(shared_from_this());
  }
  // Graph::execute would load a libcudart, which need not be PyTorch's, to look for a context.
  require(fe::detail::execute(handle, state_->plan.get(), sorted, uids, p.workspace));
}

int64_t cudnn_runtime_version() { return fe::detail::get_backend_version(); }
int64_t cudnn_frontend_version() { return CUDNN_FRONTEND_VERSION; }

int64_t cudnn_newest_device() {
  void* function = fe::detail::get_symbol("cudnnGetMaxDeviceVersion");
  return reinterpret_cast<decltype(cudnnGetMaxDeviceVersion)*>(function)();
}

}  // namespace fusedconv
