#include "cli/model_output.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/support/error.hpp"
#include "checkpoints/choice.hpp"
#include "checkpoints/gguf.hpp"
#include "checkpoints/quantization_config.hpp"
#include "cli/output.hpp"
#include "weights/saving.hpp"

namespace bitlathe::cli {
namespace {

using std::filesystem::path;
using Files = std::map<path, std::string>;

// The tokenizer's files, the licence, and the settings for generation and pooling, from the folder on.
std::set<path> companions_in(const path& folder, const path& inner = {}) {
  constexpr std::array endings{".json", ".txt", ".model", ".spm", ".jinja", ".tiktoken"};
  std::set<path> found;
  std::error_code missing;
  for (const path& file : std::filesystem::directory_iterator(folder / inner, missing)) {
    const std::string name = file.filename();
    const bool is_of_weights = name.ends_with(".index.json") || name.find("quant") != std::string::npos;
    if (checkpoints::matches_any(name, {"LICEN[CS]E*", "NOTICE*"}) && is_regular_file(file)) found.insert(inner / name);
    if (checkpoints::matches_any(name, {"additional_chat_templates", "[0-9]_Pooling"}))
      found.merge(companions_in(folder, inner / name));
    if (inner / name != "config.json" && !is_of_weights && is_regular_file(file) &&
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
  const auto modules_in = [](const checkpoints::Entries& entries) {
    std::multiset<std::string> modules;
    for (const auto& [name, entry] : entries)
      modules.insert(name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name);
    return modules;
  };
  const auto is_earlier_result = [&](const InputFile& old) {
    checkpoints::Entries stored;
    const auto image = std::make_shared<checkpoints::FileImage>(file);
    const bool is_ours = checkpoints::is_gguf(old) ? checkpoints::GgufWriter::has_written(read_gguf(image, stored))
                                                   : command_that_wrote(read_safetensors(image, stored)) == "quantize";
    return is_ours && modules_in(checkpoints::open_checkpoint(file, checkpoints::Audit({"*"})).entries) ==
                          modules_in(checkpoint.entries);
  };
  std::set<path> sources;
  for (const auto& [name, entry] : checkpoint.entries) sources.insert(entry.file);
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

// Any matrix may become a weight.
std::int64_t header_room(const checkpoints::Entries& entries) {
  std::int64_t room = 0;
  for (const auto& [name, entry] : entries) {
    const std::size_t rank = entry.array.view.shape.size();
    room += entry.open || rank == 2 || rank == 3 ? room_for_weight(name, 3)
                                                 : checkpoints::SafetensorsWriter::room_for(name, rank);
  }
  return room;
}

}  // namespace

OutputForm form_of_output(const path& output) {
  const std::string ending = normalized(output.extension().string());
  return ending == ".gguf" ? OutputForm::gguf : ending == ".safetensors" ? OutputForm::safetensors : OutputForm::folder;
}

ModelOutput::ModelOutput(const checkpoints::Checkpoint& source, const path& output, bool force)
    : file(form_of_output(output) == OutputForm::folder ? output / "model.safetensors" : output) {
  check_model_output(source, file, force);
  if (form_of_output(output) == OutputForm::folder) {
    companions_ = companions_of(source);
    check_folder_output(source, file, companions_, force);
    std::error_code failure;
    if (create_directories(output, failure)) new_folder_.path = output;
    if (failure) throw file_error("make the folder", output, failure.value());
  }
  if (form_of_output(output) == OutputForm::gguf) {
    gguf_.emplace(file, source);
  } else {
    safetensors_.emplace(file, header_room(source.entries), "quantize");
  }
}

ModelOutput::NewFolder::~NewFolder() {
  std::error_code is_not_empty;
  if (!path.empty()) std::filesystem::remove(path, is_not_empty);
}

void ModelOutput::add(const std::string& module, const WeightSource& weight) {
  gguf_ ? gguf_->add(module, weight) : add_weight(*safetensors_, module, weight);
}

void ModelOutput::copy(const std::string& name, const checkpoints::Entry& entry) {
  if (gguf_) return gguf_->copy(name, entry);
  entry.open ? add(name, open_weight(name, entry)) : safetensors_->add(name, open_array(entry).view);
}

void ModelOutput::finish() {
  gguf_ ? gguf_->finish() : safetensors_->finish();
  const Cancellation::Worker uninterrupted(nullptr);  // the weights need the rest
  for (const auto& [name, bytes] : companions_) {
    create_directories((file.parent_path() / name).parent_path());
    write_file_atomically(file.parent_path() / name, bytes);
  }
}

}  // namespace bitlathe::cli
