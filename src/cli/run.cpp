#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "bitlathe/checkpoint.hpp"
#include "cli/json.hpp"
#include "cli/output.hpp"
#include "graph/model.hpp"
#include "graph/open_extents.hpp"
#include "weights/saving.hpp"

namespace bitlathe::cli {
namespace {

using graph::onnx::Port;

// Floats are drawn from a bell curve. Other numbers are 1, which suits both masks and tokens.
Array made_up(const Port& port, const graph::Extents& extents) {
  if (!port.shape) throw value_error("the model gives no shape for '{}'; pass it with --inputs", port.name);
  const Shape shape = graph::shape_with(extents, port);
  const std::int64_t count = graph::count_of(graph::sizes_of(shape)).hint();
  const DType dtype = graph::onnx::type_numbered(port.type).dtype;
  const Array array = host_array(dtype, shape);
  std::mt19937 random(count);
  std::normal_distribution<float> bell;
  for (std::int64_t i = 0; i < count; ++i)
    store_number(static_cast<std::byte*>(array.view.data) + i * size_of(dtype), dtype,
                 is_float(dtype) ? bell(random) : 1);
  return array;
}

bool is_output_of_run(const InputFile& file) {
  checkpoints::Entries entries;
  return command_that_wrote(read_safetensors(std::make_shared<checkpoints::FileImage>(file.path), entries)) == "run";
}

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Inputs by name, and kernels by number.
std::vector<std::string> reads_of(const graph::Step& step) {
  std::vector<std::string> reads = step.inputs;
  for (const std::size_t earlier : step.earlier) reads.push_back(std::to_string(earlier + 1));
  return reads;
}

Json describe(const graph::Report& report) {
  Json kernels = Json::array();
  for (const graph::Step& step : report.steps) {
    Json kernel{{"kind", step.kind},
                {"operators", step.operators},
                {"result", step.name},
                {"dtype", name_of(step.dtype)},
                {"shape", hints_of(step.shape)},
                {"order", step.order},
                {"converts", step.converts},
                {"reads", reads_of(step)}};
    if (!step.sizes.empty()) kernel["sizes"] = hints_of(step.sizes);
    if (step.source) kernel["source"] = step.source->text;
    if (!report.seconds.empty()) kernel["microseconds"] = 1e6 * report.seconds[kernels.size()];
    kernels.push_back(kernel);
  }
  return kernels;
}

// Axes of one element are left out. Nothing, if the rest are in row-major order.
std::string layout_of(const graph::Step& step) {
  Shape order;
  std::ranges::copy_if(step.order, std::back_inserter(order), [&](int axis) { return step.shape[axis] > 1; });
  return std::ranges::is_sorted(order) ? "" : " as " + bracketed(order);
}

void print_steps(const graph::Report& report, bool explain) {
  const double total = std::reduce(report.seconds.begin(), report.seconds.end());
  for (std::size_t i = 0; const graph::Step& step : report.steps) {
    std::string line = text("{:>4}  ", i + 1);
    if (!report.seconds.empty())
      line += text("{:>9.1f} us {:>5.1f}%  ", 1e6 * report.seconds[i], 100 * report.seconds[i] / total);
    line += text("{:<11}{}", step.converts ? "conversion" : step.kind, join(step.operators, " + "));
    if (!step.sizes.empty())
      line += text("  ({} x {} x {}{})", step.sizes[1], step.sizes[2], step.sizes[3],
                   step.sizes[0] > 1 ? text(", {} times", step.sizes[0]) : "");
    print(printable(line) + "\n");
    const std::string result =
        text("{} {}{}  {}", name_of(step.dtype), graph::bracketed(step.shape), layout_of(step), step.name);
    if (explain)
      print(text("      |<- {}\n      '-> {}\n",
                 printable(reads_of(step).empty() ? "constants" : join(reads_of(step), ", ")), printable(result)));
    ++i;
  }
  print(text("\n{} kernels, of which {} only convert a layout; {:.1f} MB for tensors\n", report.steps.size(),
             std::ranges::count_if(report.steps, &graph::Step::converts),
             static_cast<double>(report.arena_size) / 1e6));
}

}  // namespace

void run_model(const RunOptions& options) {
  const std::optional<DType> dtype = find_dtype(options.dtype);
  if (!dtype) throw value_error("there is no dtype '{}'", options.dtype);
  std::shared_ptr<CompiledModel> compiled;
  double compiling = seconds_of([&] {
    compiled = std::make_shared<CompiledModel>(options.model, settings_for({options.device, options.weights, *dtype}));
  });
  std::vector<std::filesystem::path> sources = compiled->sources;
  sources.emplace_back(options.inputs);
  check_output(options.output, {"an earlier output of `bitlathe run`", is_output_of_run}, options.force, sources);
  Tensors given = options.inputs.empty() ? Tensors{} : load(options.inputs);
  const auto extents = graph::extents_named(options.extents, compiled->file.inputs);
  for (const Port& port : options.inputs.empty() ? compiled->file.inputs : std::vector<Port>{})
    given.emplace(port.name, made_up(port, extents));
  NamedViews inputs;
  for (const auto& [name, tensor] : given) {
    if (!std::holds_alternative<Array>(tensor)) throw type_error("the input '{}' is quantized", name);
    inputs[name] = std::get<Array>(tensor).view;
  }

  const Model model(compiled);
  std::map<std::string, Array> outputs;
  compiling += seconds_of([&] { outputs = model.run(inputs); });
  std::vector<double> times(options.runs);
  for (double& time : times) time = seconds_of([&] { outputs = model.run(inputs); });
  std::ranges::sort(times);
  if (!options.output.empty()) save(options.output, {outputs.begin(), outputs.end()}, "run");

  graph::Report report{options.profile ? options.runs : 0};
  compiled->run(inputs, {}, &report);
  Json summary{{"first_run_seconds", compiling},
               {"milliseconds", 1e3 * times[times.size() / 2]},
               {"arena_bytes", report.arena_size}};
  for (const std::string& name : model.outputs())
    summary["outputs"][name] = {{"dtype", name_of(outputs[name].view.dtype)}, {"shape", outputs[name].view.shape}};
  if (options.explain || options.profile) summary["kernels"] = describe(report);
  if (options.json) return print_json(summary);
  if (options.explain || options.profile) print_steps(report, options.explain);
  for (const std::string& name : model.outputs())
    print(text("{}: {} {}\n", printable(name), name_of(outputs[name].view.dtype), bracketed(outputs[name].view.shape)));
  print(text("{:.3f} ms a run, after {:.1f} s for compiling and the first run\n", 1e3 * times[times.size() / 2],
             compiling));
}

}  // namespace bitlathe::cli
