#include "checkpoints/checkpoint.hpp"

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/files.hpp"
#include "base/support/integers.hpp"
#include "checkpoints/gguf.hpp"
#include "checkpoints/layers.hpp"
#include "checkpoints/rotations.hpp"
#include "checkpoints/safetensors.hpp"

namespace bitlathe::checkpoints {
namespace {

using std::filesystem::path;
using Paths = std::vector<path>;

bool ends_with(const path& file, std::string_view ending) { return normalized(file.string()).ends_with(ending); }

Paths files_in(const path& folder, std::string_view ending) {
  Paths files;
  std::error_code failure;
  for (const path& file : std::filesystem::directory_iterator(folder, failure)) {
    if (ends_with(file, ending) && !file.filename().string().starts_with('.')) files.push_back(file);
  }
  if (failure) throw file_error("list", folder, failure.value());
  std::ranges::sort(files);
  return files;
}

Paths shards_beside(const path& file) {
  Paths shards = numbered_like(file);
  for (const path& shard : shards) {
    if (shard != file && !is_there(shard)) throw file_error("find the shard", shard, ENOENT);
  }
  return shards;
}

path shard_named(const Settings& place, const path& folder) {
  const path name = place.string();
  if (name.is_absolute() || std::ranges::count(name, "..") > 0) throw place.refusal("a shard must be in its folder");
  return folder / name;
}

// The files that an index names.
std::set<path> shards_of(const path& index) {
  std::set<path> shards;
  for (const Settings& place : Settings::read(index)["weight_map"].items())
    shards.insert(shard_named(place, index.parent_path()));
  return shards;
}

// The one index, model or set of shards that a folder has.
path main_file_of(const path& folder) {
  const auto [index, single] = std::pair(folder / "model.safetensors.index.json", folder / "model.safetensors");
  if (is_there(index) && is_there(single)) {  // saving one form leaves some or all of the other
    const std::set<path> shards = shards_of(index);
    if (shards.contains(single)) return index;
    if (std::ranges::none_of(shards, is_there)) return single;
    throw value_error("'{}' holds two checkpoints; name {} or {}, or delete the old one", folder.string(),
                      single.filename().string(), index.filename().string());
  }
  if (is_there(index) || is_there(single)) return is_there(index) ? index : single;
  for (const char* ending : {".safetensors.index.json", ".safetensors", ".gguf"}) {
    const Paths files = files_in(folder, ending);
    if (files.empty()) continue;
    if (shards_beside(files[0]) == files) return files[0];
    throw value_error("'{}' holds several checkpoints; name one of {}", folder.string(),
                      join(files, ", ", [](const path& file) { return file.filename().string(); }));
  }
  throw value_error("'{}' holds no .safetensors or .gguf file; pickled checkpoints (.bin, .pt) are not read",
                    folder.string());
}

// As transformers has it, a config may name the file.
path main_file_of(const path& folder, const Settings& config) {
  const Settings named = config["transformers_weights"];
  const bool is_file = named.word().ends_with(".safetensors") || named.word().ends_with(".safetensors.index.json");
  return is_file ? shard_named(named, folder) : main_file_of(folder);
}

class Opener {
 public:
  Opener(const Audit& audit, std::shared_ptr<Mirror> mirror) : audit_(&audit), mirror_(std::move(mirror)) {}

  Checkpoint open(const path& given) {
    std::error_code ignored;
    const bool is_folder = is_directory(given, ignored);
    checkpoint_.folder = is_folder ? given : given.parent_path();
    if (is_folder) read_config();
    const path file = is_folder ? main_file_of(given, checkpoint_.config) : given;
    if (ends_with(file, ".json")) {
      read_indexed(file);
    } else if (is_gguf(InputFile(file))) {
      read_gguf_shards(shards_beside(file));
      return std::move(checkpoint_);
    } else {
      for (const path& shard : is_folder ? shards_beside(file) : Paths{file}) read_shard(shard);
    }
    find_layers(is_folder);
    return std::move(checkpoint_);
  }

 private:
  [[nodiscard]] std::shared_ptr<FileImage> image_of(const path& file) const {
    return std::make_shared<FileImage>(file, mirror_ ? std::bind_front(&Mirror::read, mirror_, file) : ReadAt());
  }

  void read_config() { checkpoint_.config = Settings::read_if_there(checkpoint_.folder / "config.json"); }
  void read_shard(const path& file) { metadata_[file] = read_safetensors(image_of(file), checkpoint_.entries); }

  void read_indexed(const path& index) {
    const Settings places = Settings::read(index)["weight_map"];
    const std::vector<Settings> listed = places.items();
    if (listed.empty()) throw places.refusal("it must say which file holds each tensor");
    for (const Settings& place : listed) {
      const path file = shard_named(place, index.parent_path());
      if (!metadata_.contains(file)) {
        if (!is_there(file))
          throw system_error("the shard '{}', which holds '{}', is missing", file.string(), place.key());
        read_shard(file);
      }
      if (!checkpoint_.entries.contains(place.key()))
        throw place.refusal(text("'{}' has no such tensor", file.string()));
    }
  }

  void read_gguf_shards(const Paths& shards) {
    Settings& metadata = checkpoint_.metadata;
    for (const path& shard : shards) metadata = metadata.otherwise(read_gguf(image_of(shard), checkpoint_.entries));
    if (metadata["split.count"].integer(0) > std::ssize(shards))
      throw metadata["split.count"].refusal("its name does not lead to the others, as NAME-00001-of-00002.gguf would");
    checkpoint_.config = {};
    const Settings architecture = metadata["general.architecture"];
    // An architecture's keys tell how the tensors are used, which matters only once a model is built of them.
    audit_->check_keys(metadata, text("{} {}.* adapter.* clip.* diffusion.* xielu.*", descriptive_gguf_keys,
                                      architecture ? architecture.string() : ""));
    // Gemma 4's router has a scale for each expert, which is named after the stack.
    const auto of_router = architecture.word() == "gemma4" ? std::optional(".ffn_down_exps.scale") : std::nullopt;
    apply_global_scales(checkpoint_.entries, of_router);
    check_side_tensors(checkpoint_.entries, *audit_, of_router);
  }

  void find_layers(bool has_read_config) {
    const bool is_own = std::ranges::all_of(metadata_, [](const auto& file) { return is_own_file(file.second); });
    try {
      if (!has_read_config) read_config();
    } catch (const Error&) {
      if (!is_own) throw;  // our own file needs none
    }
    const Settings stated = checkpoint_.config["quantization_config"];
    const bool may_be_foreign = !is_own || (stated.is_object() && stated["quant_method"].json() == own_method);
    Entries& entries = checkpoint_.entries;
    const Quantization quantization = may_be_foreign ? quantization_of(checkpoint_.config, checkpoint_.folder, *audit_)
                                                     : Quantization{{}, std::string(own_method)};
    nlohmann::json all = nlohmann::json::object();
    for (const auto& [file, metadata] : metadata_) {
      if (metadata.is_object()) all.update(metadata.json());
    }
    gather_layers(entries, quantization, {std::move(all), "the files' metadata"}, *audit_);
    fold_rotations(entries, quantization, *audit_);
    if (std::ranges::none_of(entries, [](const auto& named) { return is_foreign_layer(named.second); })) return;
    for (const auto& [file, metadata] : metadata_) check_metadata(metadata, entries, *audit_);
    check_side_tensors(entries, *audit_);
  }

  const Audit* audit_;
  std::shared_ptr<Mirror> mirror_;
  Checkpoint checkpoint_;
  std::map<path, Settings> metadata_;  // of each safetensors file
};

}  // namespace

Paths numbered_like(const path& file) {
  const std::string stem = file.stem();
  constexpr std::size_t length = std::string_view("00002-of-00003").size();
  const std::string ending = stem.substr(stem.size() - std::min(length, stem.size()));
  const bool is_numbered = ending.size() == length && ending.substr(5, 4) == "-of-";
  const std::int64_t count = is_numbered ? parse_integer(ending.substr(9)).value_or(0) : 0;
  if (count < 1) return {file};
  Paths shards;
  for (std::int64_t i = 1; i <= count; ++i) {
    shards.push_back(file.parent_path() / text("{}{:05}-of-{:05}{}", stem.substr(0, stem.size() - length), i, count,
                                               file.extension().string()));
  }
  return shards;
}

Checkpoint open_checkpoint(const path& given, const Audit& audit, const std::shared_ptr<Mirror>& mirror) {
  return Opener(audit, mirror).open(given);
}

}  // namespace bitlathe::checkpoints
