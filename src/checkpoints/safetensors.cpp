#include "checkpoints/safetensors.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/own.hpp"

namespace bitlathe::checkpoints {
namespace {

// In the order of DType.
constexpr std::array<std::string_view, dtype_count> dtype_names{
    "BOOL", "I8", "U8", "I16", "U16", "I32", "U32", "I64", "U64", "F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E8M0"};
constexpr std::string_view metadata_key = "__metadata__";
constexpr std::string_view version_key = "bitlathe_format";
constexpr std::string_view command_key = "bitlathe_command";
constexpr std::int64_t length_size = 8;

// Where a file comes from, and what its tensors show anyway.
constexpr std::string_view known_metadata =
    "format=pt|np|tf|flax|mlx tensor_names name title description author organization license source url model "
    "base_model version date "
    "created* modified* *_by *_version notes comment tags modelspec.* total_size total_parameters "
    "gptq_bits gptq_group_size gptq_desc_act gptq_damp_percent gptq_is_marlin_format=false "
    "layer scheme n k bits group_size block_rows double_quant nested_blocksize nested_offset "
    "block_elements block_bytes ggml_type ggml_type_id "
    "checkpoint_format=gptq|gptq_v2";

Entry tensor_at(const Settings& record, std::span<const std::byte> data, const std::shared_ptr<FileImage>& image,
                std::string path) {
  const std::string type = record["dtype"].string();
  const auto* found = std::ranges::find(dtype_names, type == "F8_E5M2" ? "U8" : type);
  if (found == dtype_names.end()) throw record["dtype"].refusal("bitlathe does not read that type");
  const Shape offsets = record["data_offsets"].integers();
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[0] > offsets[1])
    throw record["data_offsets"].refusal("it must be a start and an end");
  if (offsets[1] > std::ssize(data))
    throw record["data_offsets"].refusal(text("the file has only {} bytes of data; it may be truncated", data.size()));
  const std::span bytes = data.subspan(offsets[0], offsets[1] - offsets[0]);
  const ArrayView view = checked(text("'{}' in '{}'", record.key(), path),
                                 {const_cast<std::byte*>(bytes.data()), static_cast<DType>(found - dtype_names.begin()),
                                  record["shape"].integers()});
  if (bytes_of(view) != std::ssize(bytes)) {
    throw record["data_offsets"].refusal(
        text("{} of shape {} takes {} bytes", type, bracketed(view.shape), bytes_of(view)));
  }
  return {std::move(path),
          std::string(type == "F8_E5M2" ? e5m2_kind : name_of(view.dtype)),
          {{image, bytes}},
          {view, image}};
}

std::string json_string(std::string_view name) try {
  return nlohmann::json(name).dump();
} catch (const nlohmann::json::exception&) {
  throw value_error("the name '{}' is not UTF-8", name);
}

}  // namespace

Settings read_safetensors(const std::shared_ptr<FileImage>& image, Entries& entries) {
  const InputFile& file = image->file;
  const std::string name = file.path.string();
  const std::string start = file.head(32);
  if (start.starts_with("version https://git-lfs"))
    throw value_error("'{}' is a pointer of Git LFS, not the file; run git lfs pull", name);
  if (start.starts_with("PK\3\4")) throw value_error("'{}' is a zip archive; pickled checkpoints are not read", name);
  if (file.size() < length_size) throw value_error("'{}' has only {} bytes; it is truncated", name, file.size());
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), length_size);
  if (std::cmp_greater(length, file.size() - length_size)) {
    throw value_error("'{}' has {} bytes but claims a header of {}; it is truncated, or neither safetensors nor GGUF",
                      name, file.size(), length);
  }
  const std::string origin = text("the header of '{}'", name);
  Settings::check_size(length, origin);
  const Settings header = Settings::parse(
      std::string_view(file.head(length_size + static_cast<std::int64_t>(length))).substr(length_size), origin);
  const Settings version = header[metadata_key][version_key];
  if (version) check_version(version, parse_integer(version.string()).value_or(0), own_version);

  const std::span data = image->bytes().subspan(length_size + length);
  std::vector<std::pair<Shape, std::string>> places;
  for (const Settings& record : header.items()) {
    if (record.key() == metadata_key) continue;
    add_entry(entries, record.key(), tensor_at(record, data, image, name));
    places.emplace_back(record["data_offsets"].integers(), record.key());
  }
  std::ranges::sort(places);
  std::int64_t end = 0;
  for (const auto& [offsets, tensor] : places) {
    if (offsets[0] != end) {
      throw value_error("'{}' in '{}' starts at byte {} of the data, but the tensor before it ends at {}", tensor, name,
                        offsets[0], end);
    }
    end = offsets[1];
  }
  if (end != std::ssize(data))
    throw value_error("'{}' has {} bytes of data, but its tensors end at {}", name, data.size(), end);
  return header[metadata_key];
}

bool is_own_file(const Settings& metadata) { return static_cast<bool>(metadata[version_key]); }
std::string command_that_wrote(const Settings& metadata) { return metadata[command_key].word(); }

void check_metadata(const Settings& metadata, const Entries& entries, const Audit& audit) {
  nlohmann::json rest = nlohmann::json::object();
  for (const Settings& item : metadata.items()) {
    const bool is_tied =
        item.is_string() && entries.contains(item.string());  // safetensors notes those that it left out
    const bool is_torchaos =
        item.is_string() &&
        nlohmann::json::parse(item.string(), nullptr, false).contains("_type");  // which its reader checks
    if (!is_tied && !is_torchaos) rest[item.key()] = item.json();
  }
  audit.check_keys(metadata.with_value(std::move(rest)), known_metadata);
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::int64_t header_room,
                                     std::string_view command)
    : file_(path), header_(text(R"({{"{}":{{"format":"pt","{}":"{}")", metadata_key, version_key, own_version)) {
  header_ += command.empty() ? "}" : text(R"(,"{}":"{}"}})", command_key, command);
  data_start_ = round_up(length_size + std::ssize(header_) + 1 + header_room, 64);
}

std::int64_t SafetensorsWriter::room_for(std::string_view name, std::size_t rank) {
  constexpr std::int64_t longest_number = 18;
  return std::ssize(json_string(name)) + 52 + longest_number * static_cast<std::int64_t>(rank + 2);
}

void SafetensorsWriter::add(const std::string& name, const ArrayView& host_array) {
  if (name == metadata_key) throw value_error("no tensor can have the name '{}'", name);
  if (!names_.insert(name).second) throw value_error("two tensors would have the name '{}'", name);
  if (bytes_of(host_array) % 8 != 0) {
    ragged_.emplace_back(name, dense_copy(host_array));
  } else {
    append(name, host_array.strides == row_major_strides(host_array.shape) ? host_array : dense_copy(host_array).view);
  }
}

void SafetensorsWriter::append(const std::string& name, const ArrayView& dense) {
  const std::int64_t size = bytes_of(dense);
  file_.write(data_start_ + data_size_, {static_cast<const char*>(dense.data), static_cast<std::size_t>(size)});
  header_ += text(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", json_string(name),
                  dtype_names.at(static_cast<int>(dense.dtype)),
                  join(dense.shape, ",", [](std::int64_t extent) { return std::to_string(extent); }), data_size_,
                  data_size_ + size);
  data_size_ += size;
}

void SafetensorsWriter::finish() {
  std::ranges::stable_sort(ragged_, std::greater(), [](const auto& pair) { return size_of(pair.second.view.dtype); });
  for (const auto& [name, array] : ragged_) append(name, array.view);
  header_ += '}';
  const std::int64_t length = data_start_ - length_size;
  if (std::ssize(header_) > length) throw value_error("the header needs {} bytes, but has {}", header_.size(), length);
  header_.resize(length, ' ');
  Settings::parse(header_, "the new header");  // a file beyond the reader's limits could not be loaded
  file_.write(0, {reinterpret_cast<const char*>(&length), length_size});
  file_.write(length_size, header_);
  file_.commit();
}

}  // namespace bitlathe::checkpoints
