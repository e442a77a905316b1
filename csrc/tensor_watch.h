// Says whether a model's tensors are still as they were, for a few nanoseconds each. Asking from
// Python would cost more than a small network's kernels take.
//
// Nothing here links PyTorch: fusedconv/torch_private.py passes in the addresses of its getters.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace fusedconv {

// Each takes the address of an at::Tensor, which is one pointer to its TensorImpl.
struct TensorGetters {
  template <class T>
  using Getter = int32_t (*)(const void* tensor, T* result);  // PyTorch's stable C interface.

  Getter<void*> data;
  Getter<int64_t> rank;
  Getter<int64_t*> sizes, strides;
  Getter<int32_t> dtype, device_index;
  int64_t (*version)(const void* tensor);
  bool (*requires_grad)(const void* impl);
  size_t offset;  // Of the at::Tensor in its Python object.
};

class TensorWatch {
 public:
  TensorWatch(TensorGetters getters, std::vector<pybind11::object> tensors)
      : get_(getters), tensors_(std::move(tensors)) {
    for (const auto& tensor : tensors_) {
      const Facts facts = facts_of(tensor);
      facts_.push_back(facts);
      addresses_.push_back(read(get_.data, tensor));
      for (const auto getter : {get_.sizes, get_.strides}) {
        const int64_t* numbers = read(getter, tensor);
        geometry_.insert(geometry_.end(), numbers, numbers + facts.rank);
      }
    }
  }

  // Class, dtype, device, requires_grad, sizes and strides.
  bool are_alike() const {
    auto expected = geometry_.begin();
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (Py_TYPE(tensors_[i].ptr()) != facts_[i].type) return false;
      const Facts now = facts_of(tensors_[i]), &before = facts_[i];
      if (now.rank != before.rank || now.dtype != before.dtype ||
          now.device_index != before.device_index || now.requires_grad != before.requires_grad)
        return false;
      for (const auto getter : {get_.sizes, get_.strides}) {
        if (!std::equal(expected, expected + now.rank, read(getter, tensors_[i]))) return false;
        expected += now.rank;
      }
    }
    return true;
  }

  bool are_in_place() const {
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (read(get_.data, tensors_[i]) != addresses_[i]) return false;
    }
    return true;
  }

  // The sum of their versions. It throws for an inference tensor, which has none.
  int64_t writes() const {
    int64_t total = 0;
    for (const auto& tensor : tensors_) total += get_.version(handle_of(tensor));
    return total;
  }

  int traverse(visitproc visit, void* arg) const {
    for (const auto& tensor : tensors_) Py_VISIT(tensor.ptr());
    return 0;
  }

 private:
  struct Facts {
    PyTypeObject* type;
    int64_t rank;
    int32_t dtype, device_index;
    bool requires_grad;
  };

  // Read anew each time, as torch.utils.swap_tensors gives an object another TensorImpl.
  void* const* handle_of(const pybind11::object& tensor) const {
    return reinterpret_cast<void* const*>(reinterpret_cast<char*>(tensor.ptr()) + get_.offset);
  }

  template <class T>
  T read(TensorGetters::Getter<T> getter, const pybind11::object& tensor) const {
    T result{};
    if (getter(handle_of(tensor), &result) != 0)
      throw pybind11::type_error("a weight of the model is no longer an ordinary tensor");
    return result;
  }

  Facts facts_of(const pybind11::object& tensor) const {
    return {Py_TYPE(tensor.ptr()), read(get_.rank, tensor), read(get_.dtype, tensor),
            read(get_.device_index, tensor), get_.requires_grad(*handle_of(tensor))};
  }

  TensorGetters get_;
  std::vector<pybind11::object> tensors_;
  std::vector<Facts> facts_;
  std::vector<void*> addresses_;
  std::vector<int64_t> geometry_;  // The sizes and then the strides of each.
};

}  // namespace fusedconv
