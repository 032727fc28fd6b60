#include <algorithm>

#include "base/support/error.hpp"
#include "cli/json.hpp"
#include "cli/measure.hpp"
#include "cli/workload.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/tuning.hpp"

namespace bitlathe::cli {
namespace {

void print_choices(const Json& report) {
  print(text("{:>6}{:>8}{:>8}{:>13}{:>11}  plan\n", "M", "N", "K", "before, us", "after, us"));
  for (const Json& cell : report["results"]) {
    print(text("{:>6}{:>8}{:>8}{:>13.1f}{:>11.1f}  {}\n", cell.value("m", 0), cell.value("n", 0), cell.value("k", 0),
               cell["candidates"][0].value("microseconds", 0.0), cell.value("microseconds", 0.0),
               cell.value("plan", "")));
  }
  print(text("\nStored in {}\n", report.value("table", "")));
}

}  // namespace

void tune(const TuneOptions& options) {
  const auto [device, on_gpu, format, group_size, dtype, shapes] = Workload(options.workload);
  if (device->facts.target.family != Family::cuda)
    throw value_error("only a GPU with CUDA has plans to tune, and this is {}", device->facts.name);
  if (dtype == DType::float32) throw value_error("--dtype is float32, but plans are tuned for float16 or bfloat16");
  const std::filesystem::path path = options.output.empty() ? users_table() : std::filesystem::path(options.output);
  store_plans(path, {});  // fails now if it would later
  const int segments = segment_of(options.max_m) + 1;
  Json report{{"model", device->facts.model}, {"format", format}, {"table", path.string()}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    const ColdWeights weights(*device, shapes[i], format, group_size);
    TuningTable winners;
    for (int segment = 0; segment < segments; ++segment) {
      show_progress(i * segments + segment, shapes.size() * segments);
      const std::int64_t tokens = std::int64_t{1} << segment;
      std::vector<GpuPlan> plans =
          gpu_plans(weights.first(), tokens, dtype, dtype, false);  // the one in use comes first
      plans.resize(std::min(plans.size(), options.candidates));
      const std::vector<double> seconds = weights.compare(plans, tokens, dtype);
      const auto best = std::ranges::min_element(seconds) - seconds.begin();
      winners[tuning_key(device->facts, problem_key(weights.first(), segment))] = plans[best];
      Json cell{{"m", tokens},
                {"n", shapes[i][0]},
                {"k", shapes[i][1]},
                {"plan", to_string(plans[best])},
                {"microseconds", seconds[best] * 1e6}};
      for (std::size_t j = 0; j < plans.size(); ++j)
        cell["candidates"].push_back({{"plan", to_string(plans[j])}, {"microseconds", seconds[j] * 1e6}});
      report["results"].push_back(std::move(cell));
    }
    store_plans(path, winners);
  }
  show_progress(1, 1);
  options.json ? print_json(report) : print_choices(report);
}

}  // namespace bitlathe::cli
