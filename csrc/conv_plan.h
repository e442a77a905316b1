// A convolution and its epilogue as one cuDNN graph. The frontend's header stays in conv_plan.cpp.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "types.h"

namespace fusedconv {

// Numbered as in fusedconv/backends/problem.py.
enum class Direction : int { kForward, kDataGrad, kWeightGrad };

// act((conv(x, weight) * scale + residual + bias) * mask), on 16-byte aligned tensors of one layout
// with four or five dimensions. All but the mask have the type `dtype`. The `y` of a gradient is
// that gradient, and the incoming one takes the place of the operand that `y` belongs to. A
// transposed convolution is a data gradient with an epilogue.
struct ConvGraph {
  int device;
  Direction direction;
  DType dtype;
  bool channels_last;
  std::vector<int64_t> x, weight, y, stride, padding, padding_after, dilation;
  int64_t x_pitch, residual_pitch, y_pitch;  // From one pixel to the next. 0 if it is dense.
  bool scale, residual, bias;
  std::optional<DType> mask;
  Act act;
  double alpha;
};

// The backend's own numbers: the frontend has no names for those that the stem's engines use.
using Knobs = std::vector<std::pair<int, int64_t>>;

struct EngineConfig {
  int64_t engine;
  Knobs knobs;
  bool tensor_core;
  bool nondeterministic;
  bool compiled_at_run_time;
  bool transforms;  // It spreads one Inf over its neighbours.
  bool narrows;     // It may round its inputs or its partial sums to 16 bits.
};

// cuDNN cannot run this graph with this engine. Another route can.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Binds the cuDNN that PyTorch has loaded. Call it before all else here.
void bind_cudnn();

// cuDNN's suggestions, best first. Empty if it has none.
std::vector<EngineConfig> suggest_engines(const ConvGraph& graph);

class ConvPlan : public std::enable_shared_from_this<ConvPlan> {
 public:
  // Null for an operand that the graph lacks.
  struct Pointers {
    void *x, *weight, *scale, *residual, *bias, *mask, *y, *workspace;
  };

  ConvPlan(const ConvGraph& graph, int64_t engine, const Knobs& knobs);
  ~ConvPlan();

  int64_t workspace_bytes() const;
  void execute(CUstream stream, const Pointers& pointers);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// A plan that runs during a capture is never freed, unless this thread has said that whoever owns
// the CUDA graph keeps the plans alive.
void set_graph_owner_holds_plans(bool holds);

int64_t cudnn_runtime_version();
int64_t cudnn_frontend_version();
int64_t cudnn_newest_device();  // 100 * major + 10 * minor of the compute capability.

}  // namespace fusedconv
