#include <algorithm>
#include <array>
#include <set>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/choice.hpp"
#include "checkpoints/layer.hpp"
#include "checkpoints/model.hpp"
#include "checkpoints/quantization_config.hpp"
#include "cli/json.hpp"
#include "cli/output.hpp"
#include "cli/workload.hpp"
#include "weights/packed_weight.hpp"
#include "weights/saving.hpp"

namespace bitlathe::cli {
namespace {

using std::filesystem::path;
using Files = std::map<path, std::string>;

constexpr std::string_view weight_suffix = ".weight";

std::string module_of(const std::string& name) { return name.substr(0, name.size() - weight_suffix.size()); }

// The names of the tensors to quantize. 8-bit floats are codes, whose scales lie elsewhere.
std::set<std::string> wanted_in(const checkpoints::Entries& entries, const QuantizeOptions& options) {
  std::vector<std::string> modules;
  for (const auto& [name, entry] : entries) {
    const ArrayView& view = entry.array.view;
    const bool is_matrix = view.shape.size() == 2 && std::ranges::min(view.shape) >= min_group_size;
    if (is_matrix && is_float(view.dtype) && size_of(view.dtype) > 1 && name.ends_with(weight_suffix))
      modules.push_back(module_of(name));
  }
  std::set<std::string> wanted;
  for (const std::string& module : checkpoints::chosen_modules(modules, options.only, options.skip))
    wanted.insert(module + std::string(weight_suffix));
  if (wanted.empty() && std::ranges::none_of(entries, [](const auto& pair) { return pair.second.open != nullptr; })) {
    throw value_error("'{}' has no layer to quantize: no matrix of floats that is named *.weight, and not left out",
                      options.source);
  }
  return wanted;
}

// GPT-2's Conv1D holds its weight as [K, N].
bool is_transposed(const std::string& module, const checkpoints::Settings& config) {
  const std::string model = config["model_type"].word();
  const bool has_conv1d =
      model == "gpt2" || model == "openai-gpt" || model == "imagegpt" || model == "decision_transformer";
  return has_conv1d && (module.find(".attn.") != std::string::npos || module.find(".mlp.") != std::string::npos ||
                        module.find(".crossattention.") != std::string::npos);
}

void write_model(const checkpoints::Checkpoint& checkpoint, const std::set<std::string>& wanted, const path& file,
                 const QuantizeOptions& options, Json& report) {
  const std::optional<std::int64_t> group_size =
      options.group_size == 0 ? std::nullopt : std::optional(options.group_size.value_or(usual_group_size));
  std::int64_t room = 0;
  for (const auto& [name, entry] : checkpoint.entries) {
    room += entry.open || wanted.contains(name)
                ? room_for_weight(name, 3)
                : checkpoints::SafetensorsWriter::room_for(name, entry.array.view.shape.size());
  }
  checkpoints::SafetensorsWriter writer(file, room, "quantize");
  for (std::size_t done = 0; const auto& [name, entry] : checkpoint.entries) {
    show_progress(done++, checkpoint.entries.size());
    if (wanted.contains(name)) {
      const std::string module = module_of(name);
      const Array stored = open_array(entry);
      const Array floats = is_transposed(module, checkpoint.config) ? checkpoints::transposed(stored) : stored;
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
      writer.add(name, open_array(entry).view);
    }
  }
  show_progress(1, 1);
  writer.finish();
}

// The tokenizer's files, and the settings for generation, from the folder on.
std::set<path> companions_in(const path& folder, const path& inner = {}) {
  constexpr std::array endings{".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken"};
  std::set<path> found;
  std::error_code missing;
  for (const path& file : std::filesystem::directory_iterator(folder / inner, missing)) {
    const std::string name = file.filename();
    const bool is_of_weights = name.ends_with(".index.json") || name.find("quant") != std::string::npos;
    if (name == "additional_chat_templates") found.merge(companions_in(folder, inner / name));
    if (name != "config.json" && !is_of_weights && is_regular_file(file) &&
        std::ranges::count(endings, file.extension().string()) > 0)
      found.insert(inner / name);
  }
  return found;
}

// All that a folder gets beside its weights.
Files companions_of(const checkpoints::Checkpoint& checkpoint) {
  if (!checkpoint.config) return {};
  nlohmann::json config = checkpoint.config.json();
  config.erase("compression_config");
  if (config.contains("text_config") && config["text_config"].is_object())
    config["text_config"].erase("quantization_config");
  config.update(checkpoints::own_folder_settings().json());
  Files files{{"config.json", config.dump(2) + "\n"}};
  for (const path& name : checkpoint.metadata ? std::set<path>{} : companions_in(checkpoint.folder / "."))
    files[name] = read_file(checkpoint.folder / name, 1 << 30);
  return files;
}

// An earlier result has the same tensors, whichever of them are quantized.
void check_model_output(const checkpoints::Checkpoint& checkpoint, const path& file, bool force) {
  std::set<path> sources;
  for (const auto& [name, entry] : checkpoint.entries) sources.insert(entry.file);
  const auto is_earlier_result = [&](const InputFile& /*old*/) {
    checkpoints::Entries old;
    if (command_that_wrote(read_safetensors(std::make_shared<checkpoints::FileImage>(file), old)) != "quantize")
      return false;
    const checkpoints::Entries earlier = checkpoints::open_checkpoint(file, checkpoints::Audit({"*"})).entries;
    return earlier.size() == checkpoint.entries.size() &&
           std::ranges::all_of(checkpoint.entries, [&](const auto& entry) {
             const std::string& name = entry.first;
             return old.contains(name) ||
                    old.contains((name.ends_with(weight_suffix) ? module_of(name) : name) + ".bitlathe");
           });
  };
  check_output(file, {"an earlier result for this model", is_earlier_result}, force,
               std::vector(sources.begin(), sources.end()));
}

// The files beside earlier weights are part of that result.
void check_folder_output(const checkpoints::Checkpoint& checkpoint, const path& file, const Files& companions,
                         bool force) {
  const path folder = file.parent_path();
  if (exists(folder / "model.safetensors.index.json"))
    throw value_error("'{}' holds another model in shards; choose another place", folder.string());
  const bool has_weights = exists(file) && !std::filesystem::is_empty(file);
  for (const auto& [name, bytes] : companions) {
    const auto is_earlier = [&, &wanted = bytes](const InputFile& old) {
      return has_weights || old.head(std::ssize(wanted) + 1) == wanted;
    };
    check_output(folder / name, {"part of an earlier result", is_earlier}, force);
  }
  if (checkpoint.config && !checkpoint.metadata) check_not_source(folder, checkpoint.folder / ".");
  for (const path& old : has_weights && !force ? companions_in(folder) : std::set<path>{}) {
    if (!companions.contains(old))
      throw value_error("'{}' belongs to no part of this model, and would stay beside it; move it, or give --force",
                        (folder / old).string());
  }
}

}  // namespace

void quantize(const QuantizeOptions& options) {
  const path output = options.output;
  const std::string format = format_named(options.format).name;
  if (const std::int64_t size = options.group_size.value_or(0); size != 0 && size < min_group_size)
    throw value_error("--group-size is {} but must be at least {}, or 0 for one group a row", size, min_group_size);
  const bool is_file = normalized(output.extension().string()) == ".safetensors";
  if (normalized(output.extension().string()) == ".gguf")
    throw value_error("GGUF files are not written; -o takes a folder or a .safetensors file");
  const path file = is_file ? output : output / "model.safetensors";
  const checkpoints::Audit audit(options.ignore);
  checkpoints::Checkpoint checkpoint = checkpoints::open_checkpoint(options.source, audit);
  if (!is_file && checkpoint.metadata) as_model(checkpoint, audit);
  const std::set<std::string> wanted = wanted_in(checkpoint.entries, options);
  const Files companions = is_file ? Files() : companions_of(checkpoint);
  check_model_output(checkpoint, file, options.force);
  if (!is_file) check_folder_output(checkpoint, file, companions, options.force);
  if (!is_file) create_directories(output);

  Json report{
      {"output", file.string()}, {"format", format}, {"quantized", Json::array()}, {"converted", Json::array()}};
  {
    const CleanInterrupt clean_interrupt;
    write_model(checkpoint, wanted, file, options, report);
    const Cancellation::Worker uninterrupted(nullptr);  // the weights need the rest
    for (const auto& [name, bytes] : companions) {
      create_directories((output / name).parent_path());
      write_file_atomically(output / name, bytes);
    }
  }
  std::int64_t before = 0;
  for (const auto& [name, entry] : checkpoint.entries) before += entry.stored_size();
  report.update({{"bytes_before", before}, {"bytes_after", file_size(file)}});
  options.json ? print_json(report)
               : print(text("{}: {} layers are now {}, and {} keep their codes; {:.1f} MB, from {:.1f}\n",
                            file.string(), report["quantized"].size(), format, report["converted"].size(),
                            report.value("bytes_after", 0.0) / 1e6, report.value("bytes_before", 0.0) / 1e6));
}

}  // namespace bitlathe::cli
