#include <fnmatch.h>

#include <algorithm>
#include <array>

#include "cli/json.hpp"
#include "cli/workload.hpp"
#include "formats/layer.hpp"
#include "ops/checkpoints.hpp"
#include "ops/packed_weight.hpp"
#include "support/error.hpp"
#include "types/dtype.hpp"

namespace bitlathe::cli {
namespace {

using std::filesystem::path;

constexpr std::string_view weight_suffix = ".weight";

// Embeddings, the output layer that often shares them, and routers.
constexpr std::array kept_in_floats{"*embed*",   "*embd*",   "*wte",           "*wpe",   "shared",
                                    "*.shared",  "*lm_head", "output",         "*.gate", "*expert_gate",
                                    "*gate_inp", "*router*", "*attention_bias"};

std::string module_of(const std::string& name) { return name.substr(0, name.size() - weight_suffix.size()); }

bool is_wanted(const std::string& name, const formats::Entry& entry, const QuantizeOptions& options) {
  const ArrayView& view = entry.array.view;
  if (entry.open || view.shape.size() != 2 || std::ranges::min(view.shape) < min_group_size || !is_float(view.dtype))
    return false;
  const std::string module = name.ends_with(weight_suffix) ? module_of(name) : name;
  const auto matches = [&](const std::string& pattern) { return fnmatch(pattern.c_str(), module.c_str(), 0) == 0; };
  if (!name.ends_with(weight_suffix) || std::ranges::any_of(options.skip, matches)) return false;
  return options.only.empty() ? std::ranges::none_of(kept_in_floats, matches)
                              : std::ranges::any_of(options.only, matches);
}

// GPT-2's Conv1D holds its weight as [K, N].
bool is_transposed(const std::string& module, const formats::Settings& config) {
  const std::string model = config["model_type"].word();
  const bool has_conv1d =
      model == "gpt2" || model == "openai-gpt" || model == "imagegpt" || model == "decision_transformer";
  return has_conv1d && (module.find(".attn.") != std::string::npos || module.find(".mlp.") != std::string::npos ||
                        module.find(".crossattention.") != std::string::npos);
}

void write_model(const formats::Checkpoint& checkpoint, const path& file, const QuantizeOptions& options,
                 Json& report) {
  const std::optional<std::int64_t> group_size =
      options.group_size == 0 ? std::nullopt : std::optional(options.group_size.value_or(usual_group_size));
  std::int64_t room = 0;
  for (const auto& [name, entry] : checkpoint.entries) {
    room += entry.open || is_wanted(name, entry, options)
                ? room_for_weight(name, 3)
                : formats::SafetensorsWriter::room_for(name, entry.array.view.shape.size());
  }
  formats::SafetensorsWriter writer(file, room);
  for (std::size_t done = 0; const auto& [name, entry] : checkpoint.entries) {
    show_progress(done++, checkpoint.entries.size());
    if (is_wanted(name, entry, options)) {
      const std::string module = module_of(name);
      const Array floats = is_transposed(module, checkpoint.config) ? formats::transposed(entry.array) : entry.array;
      try {
        add_weight(writer, module,
                   source_of(bitlathe::quantize(floats.view, options.format, group_size, nullptr, options.search)));
      } catch (const Error& error) {
        throw Error(error.kind(), text("'{}' in '{}': {}", name, entry.file, error.what()));
      }
      report["quantized"].push_back(module);
    } else if (entry.open) {
      add_weight(writer, name, open_weight(name, entry));
      report["converted"].push_back(name);
    } else {
      writer.add(name, entry.array.view);
    }
    release_pages(entry);
  }
  show_progress(1, 1);
  writer.finish();
}

// The config and the tokenizer's files.
void copy_companions(const formats::Settings& config, const path& from, const path& to) {
  constexpr std::array endings{".json", ".txt", ".model", ".jinja", ".tiktoken"};
  for (const path& file : std::filesystem::directory_iterator(from)) {
    const std::string name = file.filename();
    const bool is_of_weights = name.ends_with(".index.json") || name.find("quant") != std::string::npos;
    if (name != "config.json" && !is_of_weights && is_regular_file(file) &&
        std::ranges::count(endings, file.extension().string()) > 0)
      write_file_atomically(to / name, read_file(file, 1 << 30));
  }
  if (!config) return;
  nlohmann::json plain = config.json();
  plain.erase("quantization_config");
  write_file_atomically(to / "config.json", plain.dump(2) + "\n");
}

}  // namespace

void quantize(const QuantizeOptions& options) {
  const path source = options.source;
  const path output = options.output;
  const std::string format = format_named(options.format).name;
  const formats::Checkpoint checkpoint = formats::open_checkpoint(source);
  if (std::ranges::none_of(checkpoint.entries, [&](const auto& pair) {
        return pair.second.open || is_wanted(pair.first, pair.second, options);
      }))
    throw value_error("'{}' has no layer to quantize: no matrix of floats that is named *.weight, and not left out",
                      options.source);
  const bool is_file = normalized(output.extension().string()) == ".safetensors";
  const path file = is_file ? output : output / "model.safetensors";
  for (const auto& [name, entry] : checkpoint.entries) {
    std::error_code missing;
    if (equivalent(file, entry.file, missing) || (!is_file && equivalent(output, source, missing)))
      throw value_error("writing '{}' would replace the source; choose another place", options.output);
  }
  if (!is_file && exists(output / "model.safetensors.index.json"))
    throw value_error("'{}' holds another model's shards; choose another place", options.output);
  if (!is_file) create_directories(output);

  Json report{
      {"output", file.string()}, {"format", format}, {"quantized", Json::array()}, {"converted", Json::array()}};
  write_model(checkpoint, file, options, report);
  if (!is_file && is_directory(source)) copy_companions(checkpoint.config, source, output);
  std::int64_t before = 0;
  for (const auto& [name, entry] : checkpoint.entries) before += entry.stored_size();
  report.update({{"bytes_before", before}, {"bytes_after", file_size(file)}});
  options.json ? print_json(report)
               : print(text("{}: {} layers are now {}, and {} keep their codes; {:.1f} MB, from {:.1f}\n",
                            file.string(), report["quantized"].size(), format, report["converted"].size(),
                            report.value("bytes_after", 0.0) / 1e6, report.value("bytes_before", 0.0) / 1e6));
}

}  // namespace bitlathe::cli
