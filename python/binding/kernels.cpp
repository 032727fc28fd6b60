// Users' own kernels, and pictures of their layouts.

#include "arrays.hpp"
#include "base/layout/picture.hpp"
#include "base/types/dtype.hpp"
#include "functions.hpp"
#include "jit/autotune.hpp"
#include "jit/inspection.hpp"
#include "jit/writes.hpp"

namespace bitlathe::python {
namespace {

constexpr const char* tuner_name = "bitlathe.Autotuner";
constexpr const char* tile_name = "bitlathe.Tile";

using SharedKernel = std::shared_ptr<const UserKernel>;

const SharedKernel& kernel_of(PyObject* object) { return inside<SharedKernel>(object, kernel_name); }

PyObject* new_string(std::string_view words) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it
  return PyUnicode_DecodeUTF8(words.data(), std::ssize(words), "replace");
}

PyObject* new_figure(std::optional<std::int64_t> figure) {
  return figure ? PyLong_FromLongLong(*figure) : none().release();
}

SharedKernel new_kernel(PyObject* sources, PyObject* name) {
  lang::Program program;
  for (PyObject* source : items_of(sources)) {
    const std::vector<PyObject*> parts = items_of(source);
    program.push_back(make_source(string_of("a file's name", parts.at(0)), string_of("a source", parts.at(1)),
                                  static_cast<int>(integer_of("a line", parts.at(2)))));
  }
  return std::make_shared<UserKernel>(std::move(program), string_of("a name", name));
}

// Dtypes come as one-item tuples, to tell them from strings.
lang::Constant constant_of(const std::string& name, PyObject* object) {
  if (object == Py_None) return {};
  if (PyBool_Check(object) != 0) return object == Py_True;
  if (PyFloat_Check(object) != 0) return PyFloat_AsDouble(object);
  if (PyUnicode_Check(object) != 0) return string_of(name, object);
  if (PyTuple_Check(object) != 0) return dtype_of(name, items_of(object).at(0));
  return integer_of(name, object);
}

struct NewConstant {
  PyObject* operator()(std::monostate /*none*/) const { return none().release(); }
  PyObject* operator()(bool truth) const { return PyBool_FromLong(truth ? 1 : 0); }
  PyObject* operator()(std::int64_t integer) const { return PyLong_FromLongLong(integer); }
  PyObject* operator()(double real) const { return PyFloat_FromDouble(real); }
  PyObject* operator()(const std::string& string) const { return new_string(string); }
  PyObject* operator()(DType dtype) const { return Py_BuildValue("(N)", new_string(name_of(dtype))); }
};

// Calls `take` with the name and the value of each pair in a tuple.
template <typename Take>
void for_each_pair(PyObject* pairs, const Take& take) {
  for (PyObject* pair : items_of(pairs)) {
    const std::vector<PyObject*> parts = items_of(pair);
    take(string_of("a name", parts.at(0)), parts.at(1));
  }
}

lang::Constants constants_of(PyObject* pairs) {
  lang::Constants constants;
  for_each_pair(pairs, [&](const std::string& name, PyObject* value) { constants[name] = constant_of(name, value); });
  return constants;
}

Reference pairs_of(const lang::Constants& constants) {
  return tuple_of(constants, [](const auto& entry) {
    return Py_BuildValue("NN", new_string(entry.first), std::visit(NewConstant(), entry.second));
  });
}

Candidates candidates_of(PyObject* tuple) {
  Candidates candidates;
  for (PyObject* pairs : items_of(tuple)) candidates.push_back(constants_of(pairs));
  return candidates;
}

// From the constants and the arguments.
Call call_of(Arguments in) {
  Call call{constants_of(in[0])};
  for_each_pair(in[1], [&](const std::string& name, PyObject* value) {
    if (PyCapsule_IsValid(value, weight_name) != 0) return call.add(name, weight_of(value));
    Argument& argument = call.arguments.emplace_back();
    if (PyTuple_Check(value) != 0 || PyCapsule_CheckExact(value) != 0) {
      argument = view_of(name, value);
    } else if (value != Py_None) {
      argument = PyFloat_Check(value) != 0 ? Argument(PyFloat_AsDouble(value)) : Argument(integer_of(name, value));
    }
  });
  return call;
}

// From those, the device, the stream, and the names of the read-only arrays.
template <typename Runner>
auto run_on(const Runner& runner, Arguments in) {
  Call call = call_of(in);
  const std::string device = in[2] == Py_None ? call.place() : string_of("the device", in[2]);
  call.stream = stream_of(in[3]);
  for (PyObject* name : items_of(in[4])) call.read_only.push_back(string_of("a name", name));
  return without_lock([&] { return runner.run(call, device_named(device)); }, signal_has_raised);
}

Reference own_kernel(Arguments in) { return capsule(new_kernel(in[0], in[1]), kernel_name); }

Reference parameter_names(Arguments in) {
  return tuple_of(kernel_of(in[0])->signature(target_named("cuda:sm_90")).parameters,
                  [](const lang::Signature::Parameter& parameter) { return new_string(parameter.name); });
}

Reference run_kernel(Arguments in) {
  run_on(*kernel_of(in[0]), in + 1);
  return none();
}

Reference launch(Arguments in) {
  run_on(*new_kernel(in[0], in[1]), in + 2);
  return none();
}

Reference compile_kernel(Arguments in) {
  const UserKernel& kernel = *kernel_of(in[0]);
  const Call call = call_of(in + 1);
  const Target* target = in[3] == Py_None ? nullptr : &target_named(string_of("the target", in[3]));
  const Inspection found = without_lock([&] { return inspect(kernel, call, target); });
  Reference fragments = tuple_of(found.fragments, [](const auto& entry) {
    return Py_BuildValue("NNN", new_string(entry.first), new_string(entry.second.spread->to_string()),
                         capsule(entry.second, tile_name).release());
  });
  return steal(Py_BuildValue("NNiLNNN", new_string(found.ir), new_string(found.source), found.threads,
                             static_cast<long long>(found.shared_bytes), new_figure(found.registers),
                             new_figure(found.spilled_bytes), fragments.release()));
}

Reference candidates(Arguments in) {
  Candidates all = candidates_of(in[0]);
  for_each_pair(in[1], [&](const std::string& name, PyObject* list) {
    std::vector<lang::Constant> values;
    for (PyObject* value : items_of(list)) values.push_back(constant_of(name, value));
    all = product(all, name, values);
  });
  return tuple_of(all, [](const lang::Constants& candidate) { return pairs_of(candidate).release(); });
}

Reference autotuner(Arguments in) { return capsule(Autotuner(kernel_of(in[0]), candidates_of(in[1])), tuner_name); }

Reference run_tuned(Arguments in) { return pairs_of(run_on(inside<Autotuner>(in[0], tuner_name), in + 1)); }

Reference kernel_parameters(Arguments in) {
  const UserKernel& kernel = *kernel_of(in[0]);
  const Candidates all = overridden(candidates_of(in[1]), constants_of(in[2]));
  return tuple_of(without_lock([&] { return parameters_of_any_call(kernel, all); }),
                  [](const ir::Parameter& parameter) {
                    const bool is_scalar = parameter.kind == ir::Parameter::Kind::scalar;
                    return Py_BuildValue("NNN", new_string(parameter.name),
                                         new_string(is_scalar ? name_of(parameter.dtype) : "tensor"),
                                         PyBool_FromLong(parameter.written ? 1 : 0));
                  });
}

Reference layout_picture(Arguments in) {
  return steal(new_string(picture(lang::layout_spelled(string_of("a layout", in[0])))));
}

Reference tile_picture(Arguments in) {
  const auto& tile = inside<ir::Tile>(in[0], tile_name);
  return steal(new_string(picture(*tile.spread, tile.shape)));
}

}  // namespace

std::vector<PyMethodDef> kernel_functions() {
  return {method<own_kernel, 2>("own_kernel"),
          method<parameter_names, 1>("parameter_names"),
          method<run_kernel, 6>("run_kernel"),
          method<launch, 7>("launch"),
          method<compile_kernel, 4>("compile_kernel"),
          method<candidates, 2>("candidates"),
          method<autotuner, 2>("autotuner"),
          method<run_tuned, 6>("run_tuned"),
          method<kernel_parameters, 3>("kernel_parameters"),
          method<layout_picture, 1>("layout_picture"),
          method<tile_picture, 1>("tile_picture"),
          {}};
}

}  // namespace bitlathe::python
