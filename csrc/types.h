// Enums that Python passes as integers.
#pragma once

namespace fusedconv {

// Numbered as in fusedconv/backends/cuda/native.py.
enum class DType : int { kHalf, kBFloat16, kFloat, kDouble, kInt8 };

// Numbered as in fusedconv/activations.py.
enum class Act : int {
  kLinear,
  kRelu,
  kLeakyRelu,
  kRelu6,
  kSwish,
  kTanh,
  kSigmoid,
  kElu,
  kSelu,
  kSoftplus,
  kGelu,
  kHardswish,
};

}  // namespace fusedconv
