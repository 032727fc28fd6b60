#pragma once

#include <optional>

#include "bitlathe/array.hpp"
#include "python.hpp"

namespace bitlathe::python {

// From a DLPack capsule, which stays its owner's, or from (address, dtype name, shape, strides in bytes) on the host.
ArrayView view_of(std::string_view name, PyObject* object);

// From now on, each object that this thread takes a view of is added to the list. Null ends that.
void keep_borrowed_in(PyObject* list);
ArrayView unkept_view_of(std::string_view name, PyObject* object);

inline std::optional<ArrayView> optional_view_of(std::string_view name, PyObject* object) {
  return object == Py_None ? std::nullopt : std::optional(view_of(name, object));
}

DType dtype_of(std::string_view name, PyObject* object);

Reference to_dlpack(const Array& array);

}  // namespace bitlathe::python
