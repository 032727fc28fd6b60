#include "arrays.hpp"

#include <dlpack/dlpack.h>

#include <array>
#include <utility>

#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::python {
namespace {

constexpr std::array<DLDataTypeCode, dtype_count> type_codes{
    kDLBool, kDLInt,   kDLUInt,   kDLInt,   kDLUInt,  kDLInt,           kDLUInt,          kDLInt,
    kDLUInt, kDLFloat, kDLBfloat, kDLFloat, kDLFloat, kDLFloat8_e4m3fn, kDLFloat8_e8m0fnu};

DLDataType dlpack_type(DType dtype) {
  return {static_cast<std::uint8_t>(type_codes.at(static_cast<int>(dtype))),
          static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_for(std::string_view name, DLDataType type) {
  for (int number = 0; number < dtype_count; ++number) {
    const DLDataType known = dlpack_type(static_cast<DType>(number));
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return static_cast<DType>(number);
  }
  throw type_error("{} has {} elements of {} bits (DLPack type code {}), which bitlathe does not read", name,
                   type.code == kDLComplex ? "complex" : "unknown", type.bits, type.code);
}

ArrayView from_dlpack(std::string_view name, const DLTensor& tensor) {
  ArrayView view{static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                 dtype_for(name, tensor.dtype),
                 {tensor.shape, tensor.shape + tensor.ndim}};
  if (tensor.strides != nullptr) view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  const DLDeviceType where = tensor.device.device_type;
  if (where == kDLCUDA || where == kDLCUDAManaged) {
    view.device = "cuda:" + std::to_string(tensor.device.device_id);
  } else if (where == kDLROCM) {
    view.device = "hip:" + std::to_string(tensor.device.device_id);
  } else if (where != kDLCPU && where != kDLCUDAHost && where != kDLROCMHost) {
    throw value_error("{} is on a device of DLPack type {}, but must be on the CPU, CUDA or ROCm", name,
                      static_cast<int>(where));
  }
  return view;
}

thread_local PyObject* keeper = nullptr;

struct Exported {
  DLManagedTensor managed;
  Array array;
};

}  // namespace

DType dtype_of(std::string_view name, PyObject* object) {
  const std::string given = string_of(name, object);
  std::string word = normalized(given);
  if (word == "float8_e4m3fn" || word == "float8_e8m0fnu") word = word.substr(7, 4);
  if (const std::optional<DType> dtype = find_dtype(word)) return *dtype;
  throw type_error("{} is '{}', which is no dtype that bitlathe knows", name, given);
}

void keep_borrowed_in(PyObject* list) { Py_DecRef(std::exchange(keeper, Py_XNewRef(list))); }

ArrayView view_of(std::string_view name, PyObject* object) {
  if (keeper != nullptr && PyList_Append(keeper, object) != 0) throw PythonError();
  return unkept_view_of(name, object);
}

ArrayView unkept_view_of(std::string_view name, PyObject* object) {
  if (PyTuple_Check(object) == 0)
    return checked(name, from_dlpack(name, inside<DLManagedTensor>(object, "dltensor").dl_tensor));
  const std::vector<PyObject*> parts = items_of(object);
  ArrayView view{PyLong_AsVoidPtr(parts.at(0)), dtype_of(name, parts.at(1))};
  for (PyObject* extent : items_of(parts.at(2))) view.shape.push_back(integer_of(name, extent));
  for (PyObject* stride : items_of(parts.at(3))) view.strides.push_back(integer_of(name, stride) / size_of(view.dtype));
  return checked(name, std::move(view));
}

Reference to_dlpack(const Array& array) {
  auto exported = std::make_unique<Exported>();
  exported->array = array;
  ArrayView& view = exported->array.view;
  const DLDevice device = view.device == "cpu" ? DLDevice{kDLCPU, 0}
                                               : DLDevice{view.device.starts_with("hip") ? kDLROCM : kDLCUDA,
                                                          std::stoi(view.device.substr(view.device.find(':') + 1))};
  exported->managed = {{view.data, device, static_cast<int>(view.shape.size()), dlpack_type(view.dtype),
                        view.shape.data(), view.strides.data(), 0},
                       exported.get(),
                       [](DLManagedTensor* self) { delete static_cast<Exported*>(self->manager_ctx); }};
  return steal(PyCapsule_New(&exported.release()->managed, "dltensor", [](PyObject* self) {
    if (PyCapsule_IsValid(self, "dltensor") == 0) return;  // whoever renamed it owns it
    auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(self, "dltensor"));
    managed->deleter(managed);
  }));
}

}  // namespace bitlathe::python
