// Just enough C++ around Python's limited API.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/support/cancellation.hpp"
#include "base/support/error.hpp"

namespace bitlathe::python {

// Thrown when Python's own error is already set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

inline Reference steal(PyObject* fresh) {
  if (fresh == nullptr) throw PythonError();
  return Reference(fresh);
}

inline Reference none() { return steal(Py_NewRef(Py_None)); }

// The items of a tuple.
inline std::vector<PyObject*> items_of(PyObject* tuple) {
  const Py_ssize_t count = PyTuple_Size(tuple);
  if (count < 0) throw PythonError();
  std::vector<PyObject*> items(count);
  for (Py_ssize_t i = 0; i < count; ++i) items[i] = PyTuple_GetItem(tuple, i);
  return items;
}

template <typename Range, typename Convert>
Reference tuple_of(const Range& items, const Convert& convert) {
  Reference tuple = steal(PyTuple_New(std::ssize(items)));
  Py_ssize_t position = 0;
  for (const auto& item : items) PyTuple_SetItem(tuple.get(), position++, steal(convert(item)).release());
  return tuple;
}

// "str 'int4'": an object as an error should quote it.
std::string quote(PyObject* object);
std::string string_of(std::string_view name, PyObject* object);
std::int64_t integer_of(std::string_view name, PyObject* object);

// Each gives nothing for None. A size is a text such as "2GB".
std::optional<std::int64_t> optional_integer(std::string_view name, PyObject* object);
std::optional<std::string> optional_string(std::string_view name, PyObject* object);
std::optional<std::int64_t> optional_size(std::string_view name, PyObject* object);

// A C++ value that Python holds. `name` tells the kinds apart.
template <typename T>
Reference capsule(T value, const char* name) {
  auto held = std::make_unique<T>(std::move(value));
  Reference result = steal(PyCapsule_New(held.get(), name, [](PyObject* self) {
    delete static_cast<T*>(PyCapsule_GetPointer(self, PyCapsule_GetName(self)));
  }));
  static_cast<void>(held.release());  // NOLINT(bugprone-unused-return-value): the capsule has it now
  return result;
}

template <typename T>
T& inside(PyObject* object, const char* name) {
  void* held = PyCapsule_GetPointer(object, name);
  if (held == nullptr) throw PythonError();
  return *static_cast<T*>(held);
}

void take_lock(PyThreadState* state);

// Whether this is the thread that runs signal handlers.
bool is_main_thread();

// Runs the handlers of pending signals. True if one has raised, and its error is then set.
bool signal_has_raised();

// The same for Ctrl-C alone, and only while it has Python's own handler.
bool ctrl_c_has_raised();

// A user's handler may call bitlathe, and would wait for ever for a lock that the call beneath it holds. Models and
// weights that move have such locks. Work that uses neither passes `signal_has_raised`.
template <typename Work>
auto without_lock(const Work& work, bool (*has_raised)() = ctrl_c_has_raised) {
  const std::unique_ptr<PyThreadState, decltype(&take_lock)> state(PyEval_SaveThread(), take_lock);
  const Cancellation by_signals(has_raised);
  return work();
}

// While one lives, its thread has Python's lock again.
class WithLock {
 public:
  WithLock() = default;
  WithLock(const WithLock&) = delete;
  WithLock& operator=(const WithLock&) = delete;
  ~WithLock() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

// Turns the exception in flight into Python's.
void raise_current();

}  // namespace bitlathe::python
