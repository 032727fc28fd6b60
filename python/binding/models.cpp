// Compiled models, einsum, and bundles.
#include "arrays.hpp"
#include "bitlathe/bundle.hpp"
#include "functions.hpp"
#include "graph/model.hpp"
#include "graph/onnx/import.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::python {
namespace {

constexpr const char* model_name = "bitlathe.Model";
constexpr const char* bundle_name = "bitlathe.Bundle";

Reference names_from(const std::vector<std::string>& names) {
  return tuple_of(
      names, [](const std::string& name) { return PyUnicode_DecodeUTF8(name.c_str(), std::ssize(name), "replace"); });
}

Reference described(const Model& model) {
  return steal(Py_BuildValue("OOO", capsule(model, model_name).get(), names_from(model.inputs()).get(),
                             names_from(model.outputs()).get()));
}

Reference compile_model(Arguments in) {
  const std::filesystem::path path = path_of(in[0]);
  const graph::Settings settings =
      settings_for({string_of("the device", in[1]), optional_string("weights", in[2]), dtype_of("dtype", in[3])});
  return described(Model(without_lock([&] { return std::make_shared<CompiledModel>(path, settings); })));
}

Reference open_model(Arguments in) {
  const std::filesystem::path path = path_of(in[0]);
  const std::string device = string_of("the device", in[1]);
  return described(without_lock([&] { return Model::load(path, device); }));
}

Reference save_model(Arguments in) {
  const Model& model = inside<Model>(in[0], model_name);
  const std::filesystem::path path = path_of(in[1]);
  without_lock([&] { model.save(path); });
  return none();
}

NamedViews named_views(PyObject* pairs) {
  NamedViews views;
  for (PyObject* pair : items_of(pairs)) {
    const std::string name = string_of("an array's name", items_of(pair).at(0));
    views[name] = view_of(name, items_of(pair).at(1));
  }
  return views;
}

// The deleter of memory that a PyTorch tensor owns.
struct TensorOwner {
  PyObject* tensor;

  void operator()(void* /*address*/) const {
    const WithLock lock;
    Py_DecRef(tensor);
  }
};

// `new_tensor` takes a dtype's name and a shape. It may be None.
Allocator allocator_of(PyObject* new_tensor) {
  if (new_tensor == Py_None) return {};
  return [new_tensor](DType dtype, const Shape& shape) {
    const WithLock lock;
    const Reference sizes = tuple_of(shape, PyLong_FromLongLong);
    Reference tensor = steal(PyObject_CallFunction(new_tensor, "sO", std::string(name_of(dtype)).c_str(), sizes.get()));
    void* address = PyLong_AsVoidPtr(steal(PyObject_CallMethod(tensor.get(), "data_ptr", nullptr)).get());
    return Buffer(address, TensorOwner{tensor.release()});
  };
}

Reference result_from(const Array& array) {
  const auto* owner = std::get_deleter<TensorOwner>(array.memory);
  return owner != nullptr ? steal(Py_NewRef(owner->tensor)) : capsule(array, array_name);
}

// It gives None for an output that is in `out`.
Reference run_model(Arguments in) {
  const Model& model = inside<Model>(in[0], model_name);
  const NamedViews inputs = named_views(in[1]);
  const ModelRun options{named_views(in[2]), stream_of(in[4]), truth_of(in[3]), allocator_of(in[6])};
  const cpu::OpenMpGuest guest(threads_of(in[5]));
  const std::map<std::string, Array> outputs = without_lock([&] { return model.run(inputs, options); });
  return tuple_of(model.outputs(), [&](const std::string& name) {
    return (options.out.contains(name) ? none() : result_from(outputs.at(name))).release();
  });
}

Reference wait_for_model(Arguments in) {
  const Model& model = inside<Model>(in[0], model_name);
  without_lock([&] { model.wait(); });
  return none();
}

Reference einsum(Arguments in) {
  const std::string equation = string_of("the equation", in[0]);
  std::vector<graph::Input> operands;
  for (PyObject* operand : items_of(in[1])) {
    const bool is_weight = PyCapsule_IsValid(operand, weight_name) != 0;
    operands.push_back(is_weight ? graph::Input(weight_of(operand))
                                 : view_of(text("operand {}", operands.size() + 1), operand));
  }
  const std::string device = in[2] == Py_None ? "" : string_of("the device", in[2]);
  const Stream stream = stream_of(in[3]);
  const cpu::OpenMpGuest guest(threads_of(in[4]));
  return capsule(without_lock([&] { return bitlathe::einsum(equation, operands, device, stream); }), array_name);
}

Reference load_bundle(Arguments in) {
  const std::filesystem::path path = path_of(in[0]);
  std::vector<std::filesystem::path> keys;
  if (in[1] != Py_None) std::ranges::transform(items_of(in[1]), std::back_inserter(keys), path_of);
  const bool has_keys = in[1] != Py_None;
  const Bundle bundle = without_lock([&] { return has_keys ? Bundle::load(path, keys) : Bundle::load(path); });
  Reference kernels = tuple_of(bundle.kernels(), [&](const std::string& name) {
    return capsule(bundle.kernel(name).impl(), kernel_name).release();
  });
  return steal(Py_BuildValue("OOOOO", capsule(bundle, bundle_name).get(), names_from(bundle.targets()).get(),
                             names_from(bundle.kernels()).get(), kernels.get(), names_from(bundle.models()).get()));
}

Reference bundled_model(Arguments in) {
  const Bundle& bundle = inside<Bundle>(in[0], bundle_name);
  const std::string name = string_of("the name", in[1]);
  const std::string device = string_of("the device", in[2]);
  return described(without_lock([&] { return bundle.model(name, device); }));
}

Reference onnx_operators(Arguments /*none*/) { return names_from(graph::onnx::supported_operators()); }

}  // namespace

std::vector<PyMethodDef> model_functions() {
  return {method<compile_model, 4>("compile_model"),   method<open_model, 2>("open_model"),
          method<save_model, 2>("save_model"),         method<run_model, 7>("run_model"),
          method<wait_for_model, 1>("wait_for_model"), method<einsum, 5>("einsum"),
          method<load_bundle, 2>("load_bundle"),       method<bundled_model, 3>("bundled_model"),
          method<onnx_operators, 0>("onnx_operators"), {}};
}

}  // namespace bitlathe::python
