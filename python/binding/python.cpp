#include "python.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <new>
#include "base/support/sizes.hpp"

namespace bitlathe::python {
namespace {

void raise(ErrorKind kind, std::string_view message) {
  constexpr std::array names{"InvalidValue", "InvalidType", "SystemFailure", "CompileError", "SimulationError"};
  const Reference errors(PyImport_ImportModule("bitlathe.errors"));
  const Reference type(errors ? PyObject_GetAttrString(errors.get(), names.at(static_cast<int>(kind))) : nullptr);
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it
  const Reference words(type ? PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace") : nullptr);
  if (words) PyErr_SetObject(type.get(), words.get());
}

}  // namespace

std::string quote(PyObject* object) {
  PyErr_Clear();
  const Reference type_name = steal(PyObject_GetAttrString(steal(PyObject_Type(object)).get(), "__name__"));
  return string_of("", steal(PyUnicode_FromFormat("%U %.80R", type_name.get(), object)).get());
}

std::string string_of(std::string_view name, PyObject* object) {
  if (PyUnicode_Check(object) == 0) throw type_error("{} must be a string, not {}", name, quote(object));
  const Reference bytes = steal(PyUnicode_AsEncodedString(object, "utf-8", "backslashreplace"));
  return {PyBytes_AsString(bytes.get()), static_cast<std::size_t>(PyBytes_Size(bytes.get()))};
}

std::int64_t integer_of(std::string_view name, PyObject* object) {
  if (PyIndex_Check(object) == 0) throw type_error("{} must be a whole number, not {}", name, quote(object));
  const std::int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred() != nullptr)
    throw value_error("{} must be a whole number within 64 bits, not {}", name, quote(object));
  return value;
}

std::optional<std::int64_t> optional_integer(std::string_view name, PyObject* object) {
  return object == Py_None ? std::nullopt : std::optional(integer_of(name, object));
}

std::optional<std::string> optional_string(std::string_view name, PyObject* object) {
  return object == Py_None ? std::nullopt : std::optional(string_of(name, object));
}

std::optional<std::int64_t> optional_size(std::string_view name, PyObject* object) {
  return object == Py_None ? std::nullopt : std::optional(size_named(name, string_of(name, object)));
}

void take_lock(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {  // Python is shutting down and wants to unwind this daemon thread, whose frames need the lock
    while (true) pause();
  }
}

bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

bool signal_has_raised() {
  if (!is_main_thread()) return false;
  const WithLock with_lock;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

bool ctrl_c_has_raised() {
  if (!is_main_thread()) return false;
  const WithLock with_lock;
  if (PyErr_Occurred() != nullptr) return true;
  // Any code in Python, such as an import or `signal.getsignal`, would run the other handlers.
  PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), "_signal");
  if (module == nullptr) return false;
  const Reference handler(PyObject_CallMethod(module, "getsignal", "i", SIGINT));
  const Reference usual(handler ? PyObject_GetAttrString(module, "default_int_handler") : nullptr);
  if (usual && handler == usual && PyOS_InterruptOccurred() != 0) PyErr_SetNone(PyExc_KeyboardInterrupt);
  return PyErr_Occurred() != nullptr;
}

// A signal's error comes first, as Ctrl-C also ends a compiler that was running.
void raise_current() {
  if (PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0) return;
  try {
    throw;
  } catch (const Error& error) {
    raise(error.kind(), error.what());
  } catch (const std::bad_alloc&) {
    raise(ErrorKind::system, "the host is out of memory");
  } catch (const std::exception& error) {
    raise(ErrorKind::system, error.what());
  }
}

}  // namespace bitlathe::python
