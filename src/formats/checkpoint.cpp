#include "formats/checkpoint.hpp"

#include <algorithm>
#include <cerrno>
#include <set>
#include <utility>

#include "formats/gguf.hpp"
#include "formats/safetensors.hpp"
#include "support/error.hpp"
#include "support/files.hpp"
#include "support/integers.hpp"

namespace bitlathe::formats {
namespace {

using std::filesystem::path;
using Paths = std::vector<path>;

bool ends_with(const path& file, std::string_view ending) { return normalized(file.string()).ends_with(ending); }

bool is_there(const path& file) {
  std::error_code ignored;
  return exists(symlink_status(file, ignored));
}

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

Entries read_indexed(const path& index, std::vector<MappedFile>& files) {
  const Settings places = Settings::read(index)["weight_map"];
  const std::vector<Settings> listed = places.items();
  if (listed.empty()) throw places.refusal("it must say which file holds each tensor");
  Entries entries;
  std::set<path> read;
  for (const Settings& place : listed) {
    const path name = place.string();
    if (name.is_absolute() || std::ranges::count(name, "..") > 0) throw place.refusal("a shard must be in its folder");
    const path file = index.parent_path() / name;
    if (read.insert(file).second) {
      if (!is_there(file))
        throw system_error("the shard '{}', which holds '{}', is missing", file.string(), place.key());
      read_safetensors(files.emplace_back(file), entries);
    }
    if (!entries.contains(place.key())) throw place.refusal(text("'{}' has no such tensor", file.string()));
  }
  return entries;
}

// The files that an index names.
std::set<path> shards_of(const path& index) {
  std::set<path> shards;
  for (const Settings& place : Settings::read(index)["weight_map"].items())
    shards.insert(index.parent_path() / place.string());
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

Settings settings_in(const path& file) { return is_there(file) ? Settings::read(file) : Settings(); }

// Older quantizers keep their settings in a file of their own.
Settings quantization_of(const Settings& config, const path& folder) {
  Settings found = config["quantization_config"]
                       .otherwise(config["text_config"]["quantization_config"])
                       .otherwise(config["compression_config"]);
  if (found["quant_method"].word() == "gptq" && !found["checkpoint_format"] && !found["format"]) {
    Settings beside = settings_in(folder / "quantize_config.json");
    if (beside["checkpoint_format"].otherwise(beside["format"])) return beside;  // it knows more
  }
  if (found) return found;
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (is_there(folder / name)) return Settings::read(folder / name);
  }
  return settings_in(folder / "hf_quant_config.json")["quantization"];
}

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

std::int64_t Entry::stored_size() const {
  std::int64_t size = 0;
  for (const std::span<const std::byte> part : bytes) size += std::ssize(part);
  return size;
}

Entry slice_of(Entry tensor, std::int64_t number) {
  const std::size_t size = tensor.bytes.at(0).size() / std::exchange(tensor.array.view.shape.at(0), 1);
  tensor.bytes[0] = tensor.bytes[0].subspan(number * size, size);
  tensor.array.view.data = const_cast<std::byte*>(tensor.bytes[0].data());
  return tensor;
}

void add_entry(Entries& entries, std::string name, Entry entry) {
  if (const auto found = entries.find(name); found != entries.end())
    throw value_error("'{}' is in '{}' and again in '{}'", name, found->second.file, entry.file);
  entries.emplace(std::move(name), std::move(entry));
}

WeightSource open_weight(std::string_view name, const Entry& entry) {
  const auto named = [where = text("'{}' in '{}'", name, entry.file)](const auto& work) {
    try {
      return work();
    } catch (const Error& error) {
      throw value_error("{}: {}", where, error.what());
    }
  };
  WeightSource source = named(entry.open);
  source.slab = [named, slab = source.slab](std::int64_t first_row, std::int64_t rows) {
    return named([&] { return slab(first_row, rows); });
  };
  return source;
}

Checkpoint open_checkpoint(const path& given) {
  std::error_code ignored;
  const bool is_folder = is_directory(given, ignored);
  const path file = is_folder ? main_file_of(given) : given;
  Checkpoint checkpoint;
  if (!ends_with(file, ".json") && is_gguf(file)) {
    for (const path& shard : shards_beside(file))
      checkpoint.metadata =
          checkpoint.metadata.otherwise(read_gguf(checkpoint.files.emplace_back(shard), checkpoint.entries));
    return checkpoint;
  }
  bool is_own = false;
  if (ends_with(file, ".json")) {
    checkpoint.entries = read_indexed(file, checkpoint.files);
  } else {
    for (const path& shard : is_folder ? shards_beside(file) : Paths{file})
      is_own = read_safetensors(checkpoint.files.emplace_back(shard), checkpoint.entries);
  }
  const path folder = file.parent_path();
  try {
    checkpoint.config = settings_in(folder / "config.json");
  } catch (const Error&) {
    if (is_folder || !is_own) throw;  // our own file needs none
  }
  gather_layers(checkpoint.entries, is_own ? Settings() : quantization_of(checkpoint.config, folder), is_own);
  return checkpoint;
}

}  // namespace bitlathe::formats
