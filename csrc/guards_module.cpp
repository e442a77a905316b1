// fusedconv._guards: compares Python objects and tensors with a snapshot of them, in a few
// microseconds. fusedconv/capture/snapshot.py makes the snapshot, and has the same comparison in
// Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <tuple>
#include <vector>

#include "tensor_watch.h"

namespace py = pybind11;

namespace {

using Objects = std::vector<py::object>;
using Slot = std::tuple<py::object, py::object, py::object>;  // An owner, a key and its value.
using Table = std::pair<py::dict, Objects>;                   // Keys and values in turn.
using Collection = std::pair<py::object, Objects>;

// Changes whenever the dict does. From Python 3.13 there is no such number, and this is 0.
uint64_t version_of(const py::object& table) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(table.ptr())->ma_version_tag;
#else
  return 0;
#endif
}

class Comparison {
 public:
  Comparison(py::object absent, py::object unread, std::vector<Slot> attributes,
             std::vector<Slot> entries, std::vector<Table> tables,
             std::vector<Collection> collections)
      : absent_(std::move(absent)),
        unread_(std::move(unread)),
        attributes_(std::move(attributes)),
        entries_(std::move(entries)),
        tables_(std::move(tables)),
        collections_(std::move(collections)),
        versions_(tables_.size()) {}

  bool holds() {
    for (const auto& [owner, name, value] : attributes_) {
      const auto found =
          py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(owner.ptr(), name.ptr()));
      if (!found) PyErr_Clear();
      if (!same(found.ptr(), value)) return false;
    }
    for (const auto& [table, key, value] : entries_) {
      if (!same(PyDict_GetItem(table.ptr(), key.ptr()), value)) return false;
    }
    for (size_t t = 0; t < tables_.size(); ++t) {
      const auto& [table, items] = tables_[t];
      const uint64_t version = version_of(table);
      if (version != 0 && version == versions_[t]) continue;
      if (2 * table.size() != items.size()) return false;
      PyObject *key, *value;
      Py_ssize_t position = 0;
      for (size_t i = 0; i < items.size(); i += 2) {
        PyDict_Next(table.ptr(), &position, &key, &value);
        if (!same(key, items[i])) return false;
        if (!items[i + 1].is(unread_) && !same(value, items[i + 1])) return false;
      }
      versions_[t] = version;
    }
    for (const auto& [collection, items] : collections_) {
      size_t count = 0;
      for (py::handle item : collection) {
        if (count == items.size() || !same(item.ptr(), items[count++])) return false;
      }
      if (count != items.size()) return false;
    }
    return true;
  }

  // Without this, the collector could never free a model that holds its own snapshot.
  int traverse(visitproc visit, void* arg) const {
    for (const auto* slots : {&attributes_, &entries_}) {
      for (const auto& [owner, key, value] : *slots) {
        for (const auto* object : {&owner, &key, &value}) Py_VISIT(object->ptr());
      }
    }
    const auto visit_all = [&](const auto& containers) {
      for (const auto& [container, items] : containers) {
        Py_VISIT(container.ptr());
        for (const auto& item : items) Py_VISIT(item.ptr());
      }
      return 0;
    };
    if (const int result = visit_all(tables_)) return result;
    return visit_all(collections_);
  }

 private:
  bool same(PyObject* found, const py::object& expected) const {
    PyObject* const wanted = expected.ptr();
    if (found == wanted) return true;
    if (found == nullptr) return wanted == absent_.ptr();
    if (Py_TYPE(found) != Py_TYPE(wanted)) return false;
    // A zero's sign matters, and equality does not see it.
    const bool is_plain = PyLong_CheckExact(found) || PyUnicode_CheckExact(found) ||
                          (PyFloat_CheckExact(found) && PyFloat_AS_DOUBLE(found) != 0);
    return is_plain && PyObject_RichCompareBool(found, wanted, Py_EQ) == 1;
  }

  py::object absent_, unread_;
  std::vector<Slot> attributes_, entries_;
  std::vector<Table> tables_;
  std::vector<Collection> collections_;
  std::vector<uint64_t> versions_;  // At which each table was last found unchanged.
};

template <class Class>
void enable_collection(PyHeapTypeObject* heap_type) {
  heap_type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  heap_type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!py::detail::is_holder_constructed(self)) return 0;
    return py::cast<const Class&>(py::handle(self)).traverse(visit, arg);
  };
}

using fusedconv::TensorWatch;

// `getters` has the fields of TensorGetters, in its order.
TensorWatch watch_tensors(std::array<uintptr_t, 9> getters, Objects tensors) {
  fusedconv::TensorGetters typed;
  static_assert(sizeof(typed) == sizeof(getters));
  std::memcpy(&typed, getters.data(), sizeof(typed));
  return {typed, std::move(tensors)};
}

}  // namespace

PYBIND11_MODULE(_guards, m) {
  py::class_<Comparison>(m, "Comparison", py::custom_type_setup(enable_collection<Comparison>))
      .def(py::init<py::object, py::object, std::vector<Slot>, std::vector<Slot>,
                    std::vector<Table>, std::vector<Collection>>())
      .def("holds", &Comparison::holds);
  py::class_<TensorWatch>(m, "TensorWatch", py::custom_type_setup(enable_collection<TensorWatch>))
      .def(py::init(&watch_tensors))
      .def("are_alike", &TensorWatch::are_alike)
      .def("are_in_place", &TensorWatch::are_in_place)
      .def("writes", &TensorWatch::writes);
}
