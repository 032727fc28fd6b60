#include <algorithm>

#include "base/support/text.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/checkpoint.hpp"
#include "cli/json.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::cli {
namespace {

Json describe(const std::string& name, const checkpoints::Entry& entry) {
  Json tensor{{"name", name}, {"stored_as", entry.kind}, {"bytes", entry.stored_size()}};
  if (!entry.open) {
    tensor.update({{"shape", entry.array.view.shape}, {"format", name_of(entry.array.view.dtype)}});
    return tensor;
  }
  const WeightSource source = describe_weight(name, entry);
  tensor.update(
      {{"shape", source.shape}, {"format", source.scheme.format.name}, {"group_size", source.scheme.finest_group()}});
  return tensor;
}

void print_entries(const Json& report) {
  std::size_t width = 4;
  for (const Json& tensor : report["tensors"])
    width = std::max(width, std::min<std::size_t>(printable(tensor["name"]).size(), 80));
  print(text("{:<{}}  {:<22}{:<16}{:<10}{:>7}{:>12}\n", "name", width, "shape", "stored as", "format", "group", "MB"));
  for (const Json& tensor : report["tensors"]) {
    const std::string format = tensor["format"];
    print(text("{:<{}}  {:<22}{:<16}{:<10}{:>7}{:>12.2f}\n", printable(tensor["name"]), width,
               bracketed(tensor["shape"].get<Shape>()), tensor.value("stored_as", ""),
               format.substr(0, format.find(':')), tensor.contains("group_size") ? tensor["group_size"].dump() : "",
               tensor.value("bytes", 0.0) / 1e6));
  }
  print(text("\n{} tensors, {} of them quantized: {:.1f} million numbers in {:.1f} MB\n", report["tensors"].size(),
             report.value("quantized", 0), report.value("elements", 0.0) / 1e6, report.value("bytes", 0.0) / 1e6));
}

}  // namespace

void inspect(const InspectOptions& options) {
  const checkpoints::Checkpoint checkpoint =
      checkpoints::open_checkpoint(options.path, checkpoints::Audit(options.ignore));
  std::vector<const checkpoints::Entries::value_type*> entries;
  for (const auto& pair : checkpoint.entries) entries.push_back(&pair);
  std::vector<Json> tensors(entries.size());
  cpu::parallel_for(std::ssize(entries),
                    [&](std::int64_t i) { tensors[i] = describe(entries[i]->first, entries[i]->second); });
  std::int64_t bytes = 0;
  std::int64_t elements = 0;
  for (const Json& tensor : tensors) {
    bytes += tensor["bytes"].get<std::int64_t>();
    elements += element_count(tensor["shape"]);
  }
  const auto quantized =
      std::ranges::count_if(tensors, [](const Json& tensor) { return tensor.contains("group_size"); });
  const Json report{{"tensors", tensors}, {"quantized", quantized}, {"elements", elements}, {"bytes", bytes}};
  options.json ? print_json(report) : print_entries(report);
}

}  // namespace bitlathe::cli
