// bitlathe._core. Its functions take positional arguments only; _core.pyi lists them.
#include <array>

#include "arrays.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "bitlathe/embedding.hpp"
#include "functions.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/requests.hpp"
#include "ops/moe/experts.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/binary.hpp"
#include "weights/decoding.hpp"
#include "weights/residency.hpp"

namespace bitlathe::python {
namespace {

Reference shape_tuple(const Shape& shape) { return tuple_of(shape, PyLong_FromLongLong); }

Reference quantize(Arguments in) {
  const ArrayView a = view_of("a", in[0]);
  const std::string format = string_of("the format", in[1]);
  const std::optional<std::int64_t> group_size =
      in[2] == Py_Ellipsis ? usual_group_size : optional_integer("group_size", in[2]);
  const Stream stream = stream_of(in[3]);
  const bool search = truth_of(in[4]);
  return capsule(
      without_lock([&] { return bitlathe::quantize(a, format, group_size, stream, search); }, signal_has_raised),
      weight_name);
}

Reference from_codes(Arguments in) {
  const ArrayView codes = view_of("codes", in[0]);
  const std::string format = string_of("the format", in[1]);
  const CodeOptions options{optional_view_of("scales", in[2]),  optional_view_of("zeros", in[3]),
                            optional_view_of("offsets", in[4]), optional_integer("group_size", in[7]),
                            integer_of("block_rows", in[8]),    optional_view_of("global_scale", in[5]),
                            optional_view_of("g_idx", in[6]),   stream_of(in[9])};
  return capsule(without_lock([&] { return Weight::from_codes(codes, format, options); }), weight_name);
}

Reference describe_weight(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  return steal(Py_BuildValue("OssL", shape_tuple(weight.shape()).get(), weight.dtype().c_str(), weight.device().c_str(),
                             static_cast<long long>(weight.nbytes())));
}

Reference move_weight(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  const std::string device = string_of("the device", in[1]);
  return capsule(without_lock([&] { return weight.to(device); }), weight_name);
}

Reference dequantize(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  return capsule(without_lock([&] { return weight.dequantize(); }), array_name);
}

Reference dequantize_into(Arguments in) {
  const Weight& w = weight_of(in[0]);
  const PackedWeight& weight = w.packed();
  const ArrayView out = operand("out", view_of("out", in[1]), weight.facts);
  if (out.shape != weight.shape || (out.device == "cpu" && out.dtype != DType::float32))
    throw value_error("out must be a new array of shape {}, in float32 on the host", bracketed(weight.shape));
  const Stream stream = stream_of(in[2]);
  without_lock([&] { run_once(w, dequantize_launches(w, out), stream); });
  return none();
}

Reference shard(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  const std::array numbers{integer_of("axis", in[1]), integer_of("rank", in[2]), integer_of("world", in[3])};
  return capsule(without_lock([&] { return weight.shard(numbers[0], numbers[1], numbers[2]); }), weight_name);
}

Reference concat(Arguments in) {
  std::vector<Weight> weights;
  for (PyObject* weight : items_of(in[0])) weights.push_back(weight_of(weight));
  const bool interleave = truth_of(in[1]);
  return capsule(without_lock([&] { return bitlathe::concat(weights, interleave); }), weight_name);
}

GpuPlan plan_of(PyObject* object) {
  GpuPlan plan;
  if (PyArg_ParseTuple(object, "iiiiiiiii", &plan.kernel, &plan.tokens, &plan.warps_n, &plan.warps_k, &plan.row_tiles,
                       &plan.split, &plan.stages, &plan.resident, &plan.warp_k_tiles) == 0)
    throw PythonError();
  return plan;
}

// x is a type, or "requantized" for int8 beside weights that are rounded to it.
Reference plans(Arguments in) {
  const bool requantized = string_of("x", in[2]) == "requantized";
  const DType dtype = requantized ? DType::int8 : dtype_of("x", in[2]);
  const PackedWeight& weight = weight_of(in[0]).packed();
  const std::int64_t m = integer_of("m", in[1]);
  return tuple_of(weight.shape.size() == 3 ? experts_plans(weight, m, dtype, dtype)
                                           : gpu_plans(weight, m, dtype, dtype, truth_of(in[3]), requantized),
                  [](const GpuPlan& plan) {
                    return Py_BuildValue("iiiiiiiii", plan.kernel, plan.tokens, plan.warps_n, plan.warps_k,
                                         plan.row_tiles, plan.split, plan.stages, plan.resident, plan.warp_k_tiles);
                  });
}

std::optional<Activations> activations_of(PyObject* name) {
  return name == Py_None ? std::nullopt : std::optional(activations_named(string_of("activations", name)));
}

std::string activation_of(PyObject* name) {
  if (name == Py_None) return {};
  std::string word = string_of("activation", name);
  if (word.empty()) throw value_error("activation is empty, but must be None or one of the activations' names");
  return word;
}

Reference check_activations(Arguments in) {
  activations_of(in[0]);
  return none();
}

Reference warmup(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  const std::int64_t max_m = integer_of("max_m", in[1]);
  std::vector<DType> dtypes;
  for (PyObject* name : items_of(in[2])) dtypes.push_back(dtype_of("dtype", name));
  WarmupOptions options{.activations = activations_of(in[3]),
                        .batch_invariant = truth_of(in[4]),
                        .activation = activation_of(in[6]),
                        .gated = truth_of(in[7]),
                        .residual = truth_of(in[8])};
  if (in[5] != Py_None) options.out_dtype = dtype_of("out_dtype", in[5]);
  without_lock([&] { bitlathe::warmup(weight, max_m, dtypes, options); });
  return none();
}

Reference codebook(Arguments in) {
  const Array array = on_host(view_of("values", in[0]), stream_of(in[1]));
  if (array.view.shape.size() != 1)
    throw value_error("a codebook is a list of numbers, but this has shape {}", bracketed(array.view.shape));
  std::vector<float> values(array.view.shape[0]);
  read_row(array.view, 0, values);
  return steal(PyUnicode_FromString(bitlathe::codebook(values).c_str()));
}

ir::Kernel lowered_plan(const PackedWeight& weight, const GpuPlan& plan, DType x, const Target& target) {
  const DType y = size_of(x) == 1 ? DType::float16 : x;
  const GpuOperands operands{x, {.y = y, .bias = y, .has_x_scales = x != y}, true};
  const bool finite = weight.magnitudes.finite;
  const Request request = weight.shape.size() == 2
                              ? gpu_matmul_request(weight.scheme, weight.packing, finite, plan, operands)
                              : gpu_experts_request(weight.scheme, weight.packing, finite, plan, operands,
                                                    plan.tokens == 1 ? std::optional(DType::int64) : std::nullopt);
  return without_lock([&] { return request.lowered(target); });
}

Reference compile_plan(Arguments in) {
  const Target& target = target_named(string_of("the target", in[3]));
  const ir::Kernel kernel = lowered_plan(weight_of(in[0]).packed(), plan_of(in[1]), dtype_of("x", in[2]), target);
  const std::string code = without_lock([&] { return binary_of(kernel, target).code; });
  return steal(PyBytes_FromStringAndSize(code.data(), std::ssize(code)));
}

// The bytes of shared memory that the planner expects, and those that the kernel takes.
Reference shared_sizes(Arguments in) {
  const PackedWeight& weight = weight_of(in[0]).packed();
  const GpuPlan plan = plan_of(in[1]);
  const DType x = dtype_of("x", in[2]);
  const GpuProblem problem = gpu_problem(weight, plan.tokens, x, size_of(x) == 1 ? DType::float16 : x, false);
  return steal(
      Py_BuildValue("LL", shared_size(plan, problem), lowered_plan(weight, plan, x, *problem.target).shared_size));
}

Reference result_dtype(Arguments in) {
  const DType dtype =
      bitlathe::result_dtype(view_of("x", in[0]).dtype, weight_of(in[1]).packed().scheme, truth_of(in[2]));
  return steal(PyUnicode_FromString(std::string(name_of(dtype)).c_str()));
}

Reference matmul(Arguments in) {
  const ArrayView x = view_of("x", in[0]);
  const Weight& weight = weight_of(in[1]);
  const ArrayView out = view_of("out", in[2]);
  const MatmulOptions options{.bias = optional_view_of("bias", in[3]),
                              .activations = activations_of(in[4]),
                              .batch_invariant = truth_of(in[5]),
                              .stream = stream_of(in[6]),
                              .x_scales = optional_view_of("x_scales", in[8]),
                              .activation = activation_of(in[10]),
                              .gated = truth_of(in[11]),
                              .residual = optional_view_of("residual", in[12])};
  const std::optional<GpuPlan> plan = in[7] == Py_None ? std::nullopt : std::optional(plan_of(in[7]));
  const cpu::OpenMpGuest guest(threads_of(in[9]));
  without_lock([&] { bitlathe::matmul(x, weight, out, options, plan ? &*plan : nullptr); });
  return none();
}

// For tests: a matmul on either side of a folded RMS norm.
Reference matmul_in_norm(Arguments in) {
  const auto array = [&](const char* name, int position) { return optional_view_of(name, in[position]); };
  const Weight& weight = weight_of(in[1]);
  const FoldedNorm norm{array("weight", 4), array("normed", 5), array("squares", 6), array("x_squares", 7),
                        PyFloat_AsDouble(in[8])};
  const std::optional<GpuPlan> plan = in[9] == Py_None ? std::nullopt : std::optional(plan_of(in[9]));
  run_once(weight,
           matmul_launches(view_of("x", in[0]), weight, view_of("out", in[2]), {.residual = array("residual", 3)},
                           {chooser_of(plan ? &*plan : nullptr), norm}),
           nullptr);
  return none();
}

Reference experts(Arguments in) {
  const ArrayView x = view_of("x", in[0]);
  const Weight& weight = weight_of(in[1]);
  const ArrayView ids = view_of("expert_ids", in[2]);
  const ArrayView out = view_of("out", in[3]);
  const ExpertsOptions options{optional_view_of("routing_weights", in[4]), optional_view_of("bias", in[5]),
                               activations_of(in[6]), stream_of(in[7])};
  const std::optional<GpuPlan> plan = in[8] == Py_None ? std::nullopt : std::optional(plan_of(in[8]));
  const cpu::OpenMpGuest guest(threads_of(in[9]));
  without_lock([&] { bitlathe::experts(x, weight, ids, out, options, plan ? &*plan : nullptr); });
  return none();
}

Reference embedding(Arguments in) {
  const ArrayView ids = view_of("ids", in[0]);
  const Weight& weight = weight_of(in[1]);
  const ArrayView out = view_of("out", in[2]);
  const Stream stream = stream_of(in[3]);
  const cpu::OpenMpGuest guest(threads_of(in[4]));
  without_lock([&] { bitlathe::embedding(ids, weight, out, stream); });
  return none();
}

Reference dense_matmul(Arguments in) {
  const std::array views{checked("x", view_of("x", in[0])), checked("w", view_of("w", in[1])),
                         checked("y", view_of("y", in[2]))};
  without_lock([&] { dense_matmul_on_cpu(views[0], views[1], views[2]); });
  return none();
}

Reference empty(Arguments in) {
  Shape shape;
  for (PyObject* extent : items_of(in[0])) shape.push_back(integer_of("an extent", extent));
  return capsule(result_array(device_named(string_of("the device", in[2])), dtype_of("out_dtype", in[1]), shape),
                 array_name);
}

// For benchmarks: a dense host array's copy in the memory of a device that takes host arrays. Only kernels can read it.
Reference resident(Arguments in) {
  const ArrayView view = view_of("the array", in[0]);
  Device& device = device_named(string_of("the device", in[1]));
  const Buffer memory = device.allocate(bitlathe::bytes_of(view));
  device.upload(memory.get(), view.data, bitlathe::bytes_of(view), nullptr);
  return capsule(Array{view_on(device, memory.get(), view.dtype, view.shape), memory}, array_name);
}

Reference describe_array(Arguments in) {
  const ArrayView view = view_of("the array", in[0]);
  return steal(Py_BuildValue("Oss", shape_tuple(view.shape).get(), std::string(name_of(view.dtype)).c_str(),
                             view.device.c_str()));
}

Reference bytes_of(Arguments in) {
  const ArrayView& view = inside<Array>(in[0], array_name).view;
  return steal(Py_BuildValue("NL", PyLong_FromVoidPtr(view.data), static_cast<long long>(bitlathe::bytes_of(view))));
}

Reference export_array(Arguments in) {
  const Array& array = inside<Array>(in[0], array_name);
  if (truth_of(in[1])) without_lock([&] { device_named(array.view.device).synchronize(nullptr); });
  return to_dlpack(array);
}

}  // namespace
}  // namespace bitlathe::python

PyMODINIT_FUNC PyInit__core() {
  namespace p = bitlathe::python;
  static std::array methods{p::method<p::quantize, 5>("quantize"),
                            p::method<p::syntax, 1>("syntax"),
                            p::method<p::from_codes, 10>("from_codes"),
                            p::method<p::describe_weight, 1>("describe_weight"),
                            p::method<p::move_weight, 2>("move_weight"),
                            p::method<p::dequantize, 1>("dequantize"),
                            p::method<p::dequantize_into, 3>("dequantize_into"),
                            p::method<p::shard, 4>("shard"),
                            p::method<p::concat, 2>("concat"),
                            p::method<p::experts, 10>("experts"),
                            p::method<p::embedding, 5>("embedding"),
                            p::method<p::plans, 4>("plans"),
                            p::method<p::check_activations, 1>("check_activations"),
                            p::method<p::warmup, 9>("warmup"),
                            p::method<p::codebook, 2>("codebook"),
                            p::method<p::compile_plan, 4>("compile_plan"),
                            p::method<p::shared_sizes, 3>("shared_sizes"),
                            p::method<p::result_dtype, 3>("result_dtype"),
                            p::method<p::matmul, 13>("matmul"),
                            p::method<p::matmul_in_norm, 10>("matmul_in_norm"),
                            p::method<p::dense_matmul, 3>("dense_matmul"),
                            p::method<p::empty, 3>("empty"),
                            p::method<p::resident, 2>("resident"),
                            p::method<p::describe_array, 1>("describe_array"),
                            p::method<p::bytes_of, 1>("bytes_of"),
                            p::method<p::export_array, 2>("export_array"),
                            PyMethodDef{}};
  static PyModuleDef definition{
      PyModuleDef_HEAD_INIT, "bitlathe._core", nullptr, -1, methods.data(), nullptr, nullptr, nullptr, nullptr};
  PyObject* module = PyModule_Create(&definition);
  static std::array parts{p::checkpoint_functions(), p::kernel_functions(), p::model_functions(),
                          p::queue_functions(),      p::tier_functions(),   p::llm_functions()};
  for (std::vector<PyMethodDef>& part : parts) {
    if (module != nullptr) PyModule_AddFunctions(module, part.data());
  }
  if (module != nullptr) PyModule_AddStringConstant(module, "version", BITLATHE_VERSION);
  return module;
}
