// What the files of bitlathe._core share.
#pragma once

#include <filesystem>
#include <utility>
#include <vector>

#include "bitlathe/checkpoint.hpp"
#include "checkpoints/remote.hpp"
#include "python.hpp"

namespace bitlathe::python {

using Arguments = PyObject* const*;

inline constexpr const char* weight_name = "bitlathe.Weight";
inline constexpr const char* array_name = "bitlathe.Array";
inline constexpr const char* kernel_name = "bitlathe.Kernel";

inline const Weight& weight_of(PyObject* object) { return inside<Weight>(object, weight_name); }
inline Stream stream_of(PyObject* object) { return PyLong_AsVoidPtr(object); }

inline std::filesystem::path path_of(PyObject* bytes) {
  char* letters = nullptr;
  if (PyBytes_AsStringAndSize(bytes, &letters, nullptr) != 0) throw PythonError();
  return letters;
}

inline bool truth_of(PyObject* object) {
  const int truth = PyObject_IsTrue(object);
  if (truth < 0) throw PythonError();
  return truth != 0;
}

template <Reference (*function)(Arguments), Py_ssize_t count>
PyMethodDef method(const char* name) {
  PyObject* (*guarded)(PyObject*, Arguments, Py_ssize_t) = [](PyObject* /*module*/, Arguments in,
                                                              Py_ssize_t given) -> PyObject* {
    try {
      if (given != count) throw type_error("this function takes {} arguments, not {}", count, given);
      Reference result = function(in);
      return PyErr_Occurred() == nullptr ? result.release() : nullptr;  // a signal may have come too late to stop it
    } catch (...) {
      raise_current();
      return nullptr;
    }
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded)), METH_FASTCALL, nullptr};
}

inline int threads_of(PyObject* object) { return static_cast<int>(integer_of("the number of threads", object)); }

inline std::vector<std::string> patterns_of(PyObject* tuple) {
  std::vector<std::string> strings;
  for (PyObject* item : items_of(tuple)) strings.push_back(string_of("a pattern", item));
  return strings;
}

inline int priority_of(PyObject* object) {
  const std::int64_t priority = integer_of("priority", object);
  if (!std::in_range<int>(priority)) throw value_error("priority is {}, which does not fit in 32 bits", priority);
  return static_cast<int>(priority);
}

// Tensors cross as a tuple of (name, whether it is a weight, the weight or the array).
Reference tensors_tuple(const Tensors& tensors);

checkpoints::Remote remote_of(PyObject* object);

std::vector<PyMethodDef> queue_functions();
std::vector<PyMethodDef> tier_functions();
std::vector<PyMethodDef> checkpoint_functions();
std::vector<PyMethodDef> kernel_functions();
std::vector<PyMethodDef> model_functions();
std::vector<PyMethodDef> llm_functions();
Reference syntax(Arguments in);

}  // namespace bitlathe::python
