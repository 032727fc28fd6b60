// The container. gguf_blocks.cpp and gguf_grids.cpp have the quantized types.
#include "checkpoints/gguf.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::checkpoints {
namespace {

using Json = nlohmann::json;

constexpr std::uint64_t max_records = 1 << 18;  // keys, and tensors
constexpr std::uint64_t max_name = 65535;
constexpr std::uint64_t first_read = 1 << 16;  // nothing states the size of a header
constexpr std::uint64_t max_kept = 1 << 22;    // items, in all the lists that are kept
constexpr int max_depth = 8;

// By ggml's numbers. The plain types have the names of our dtypes.
constexpr std::array<std::string_view, 42> type_names{
    "float32",    "float16",    "Q4_0",       "Q4_1",     "Q4_2",     "Q4_3",     "Q5_0",     "Q5_1",    "Q8_0",
    "Q8_1",       "Q2_K",       "Q3_K",       "Q4_K",     "Q5_K",     "Q6_K",     "Q8_K",     "IQ2_XXS", "IQ2_XS",
    "IQ3_XXS",    "IQ1_S",      "IQ4_NL",     "IQ3_S",    "IQ2_S",    "IQ4_XS",   "int8",     "int16",   "int32",
    "int64",      "float64",    "IQ1_M",      "bfloat16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0",   "TQ2_0",
    "IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8", "MXFP4",    "NVFP4",    "Q1_0"};

// The metadata's types, by their numbers. The two gaps are a string and a list.
constexpr std::uint32_t string_type = 8;
constexpr std::uint32_t list_type = 9;
constexpr std::array<std::optional<DType>, 13> value_types{
    DType::uint8,   DType::int8,  DType::uint16, DType::int16,  DType::uint32, DType::int32,  DType::float32,
    DType::boolean, std::nullopt, std::nullopt,  DType::uint64, DType::int64,  DType::float64};

// Reads a header as far as it goes.
constexpr std::uint64_t longest_short_list = 1024;  // which has room for a number for each layer

class Cursor {
 public:
  Cursor(ReadAt read, std::uint64_t size, std::string file)
      : read_(std::move(read)), size_(size), file_(std::move(file)) {}

  [[nodiscard]] Error failure(std::string_view cause) const {
    return value_error("{} in '{}' {}", subject, file_, cause);
  }
  [[nodiscard]] std::size_t position() const { return position_; }

  // Returns where they start.
  std::uint64_t skip(std::uint64_t count, std::uint64_t size = 1) {
    if (count > (size_ - position_) / size) throw failure("runs past the end of the file, which may be truncated");
    return std::exchange(position_, position_ + count * size);
  }

  // They are valid until the next are taken.
  const char* take(std::uint64_t count, std::uint64_t size = 1) {
    const std::uint64_t start = skip(count, size);
    if (const std::uint64_t known = head.size(); position_ > known) {
      if (position_ > largest_header) throw failure(text("ends past {} bytes, the limit of a header", largest_header));
      head.resize(std::max(position_, std::min({std::max(2 * known, first_read), size_, largest_header})));
      read_(static_cast<std::int64_t>(known), std::as_writable_bytes(std::span(head)).subspan(known));
    }
    return &head[start];
  }

  template <typename Number>
  Number read() {
    Number number;
    std::memcpy(&number, take(sizeof number), sizeof number);
    return number;
  }

  std::string_view string() {
    const auto length = read<std::uint64_t>();
    return {take(length), length};
  }

  // Errors are about it from here on.
  std::string name(std::string_view kind, std::uint64_t number) {
    subject = text("the name of {} {}", kind, number);
    const std::string_view found = string();
    if (found.size() > max_name) throw failure(text("is longer than {} bytes", max_name));
    subject = text("the {} '{}'", kind, found);
    return std::string(found);
  }

  Json value(std::uint32_t type, int depth = 0) {
    if (type >= value_types.size()) throw failure(text("has the unknown type {}", type));
    if (type == string_type) return depth > 0 && !keeps_lists ? (string(), Json()) : Json(string().substr(0, max_name));
    if (const std::optional<DType> dtype = value_types[type]) {
      const double number = load_number(take(size_of(*dtype)), *dtype);
      if (dtype == DType::boolean) return number != 0;
      return is_float(*dtype) || number > 0x1p62 ? Json(number) : Json(static_cast<std::int64_t>(number));
    }
    if (depth >= max_depth) throw failure(text("has lists nested more than {} deep", max_depth));
    const auto inner = read<std::uint32_t>();
    const auto count = read<std::uint64_t>();
    const std::optional<DType> dtype = inner < list_type ? value_types[inner] : std::nullopt;
    if (keeps_lists || (dtype && depth == 0 && count <= longest_short_list)) return kept_list(inner, count, depth);
    if (dtype) {
      take(count, size_of(*dtype));
    } else {
      for (std::uint64_t i = 0; i < count; ++i) value(inner, depth + 1);
    }
    return {{"length", count}};
  }

  std::string subject = "the header";
  std::string head;  // what has been read
  bool keeps_lists = false;

 private:
  Json kept_list(std::uint32_t type, std::uint64_t count, int depth) {
    if (count > max_kept - kept_) throw failure(text("brings the lists past {} items, which is the limit", max_kept));
    kept_ += count;
    Json list = Json::array();
    for (std::uint64_t i = 0; i < count; ++i) list.push_back(value(type, depth + 1));
    return list;
  }

  std::uint64_t kept_ = 0;
  ReadAt read_;
  std::uint64_t size_;
  std::string file_;
  std::size_t position_ = 0;
};

struct Record {
  std::string name;
  Shape shape = {};
  std::string_view type = {};
  const BlockType* blocks = nullptr;
  DType dtype = DType::uint8;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

Record read_record(Cursor& cursor, std::uint64_t number) {
  Record record{cursor.name("tensor", number)};
  const auto rank = cursor.read<std::uint32_t>();
  if (rank > 4) throw cursor.failure(text("has {} axes, but GGUF allows 4", rank));
  double count = 1;
  for (std::uint32_t axis = 0; axis < rank; ++axis) {
    const auto extent = cursor.read<std::uint64_t>();
    count *= static_cast<double>(std::max<std::uint64_t>(extent, 1));
    if (count > 0x1p56) throw cursor.failure(text("has the impossible extent {}", extent));
    record.shape.insert(record.shape.begin(), static_cast<std::int64_t>(extent));
  }
  const auto type = cursor.read<std::uint32_t>();
  if (type >= type_names.size()) throw cursor.failure(text("has the unknown type {}", type));
  record.type = type_names[type];
  record.offset = cursor.read<std::uint64_t>();
  if (const std::optional<DType> dtype = find_dtype(record.type)) {
    record.dtype = *dtype;
    record.size = element_count(record.shape) * size_of(*dtype);
    return record;
  }
  record.blocks = block_type_named(record.type);
  if (record.blocks == nullptr) throw cursor.failure(text("is {}, which bitlathe does not support", record.type));
  if (rank == 0 || record.shape.back() % record.blocks->weights != 0) {
    throw cursor.failure(text("has shape {}, but a row of {} is made of blocks of {}", bracketed(record.shape),
                              record.type, record.blocks->weights));
  }
  record.size = element_count(record.shape) / record.blocks->weights * record.blocks->size;
  return record;
}

Entry as_blocks(Entry entry, const BlockType* type) {
  entry.stored[0].are_codes = true;
  entry.open = [type, array = std::exchange(entry.array, {})] {
    return source_of_blocks(*type, array.view.shape, array);
  };
  return entry;
}

// There is one factor, or one for each expert.
Entry with_global_scales(Entry weight, const std::vector<float>& factors) {
  if (weight.expert) {
    weight.expert = [expert = weight.expert, factors](std::int64_t number) {
      return with_global_scales(expert(number), {factors[number % factors.size()]});
    };
  }
  weight.open = [open = weight.open, factors] {
    WeightSource source = open();
    source.scheme.has_global_scale = true;
    source.slab = [plain = source, factors](std::int64_t first_row, std::int64_t rows) {
      Slab slab = plain.slab(first_row, rows);
      slab.global_scales.resize(rows);
      for (std::int64_t i = 0; i < rows; ++i)
        slab.global_scales[i] = factors[(first_row + i) / plain.rows() % factors.size()];
      return slab;
    };
    return source;
  };
  return weight;
}

void add_tensor(const Record& record, std::span<const std::byte> bytes, const std::shared_ptr<FileImage>& image,
                Entries& entries) {
  const Array array{{const_cast<std::byte*>(bytes.data()), record.dtype, record.shape, row_major_strides(record.shape)},
                    image};
  const Entry plain{image->file.path, std::string(record.type), {{image, bytes}}, array};
  if (record.blocks == nullptr) return add_entry(entries, record.name, plain);
  Entry entry = as_blocks(plain, record.blocks);
  if (record.shape.size() == 3) {
    entry.experts = record.shape[0];
    entry.expert = [plain, type = record.blocks](std::int64_t number) {
      return as_blocks(slice_of(plain, number), type);
    };
  }
  std::string_view name = record.name;
  if (name.ends_with(".weight")) name.remove_suffix(std::string_view(".weight").size());
  add_entry(entries, std::string(name), std::move(entry));
}

// With the number of tensors, whose records follow.
std::pair<Json, std::uint64_t> read_metadata(Cursor& cursor, bool with_vocabulary,
                                             std::vector<std::pair<std::string, std::string>>* records = nullptr) {
  if (std::memcmp(cursor.take(4), "GGUF", 4) != 0) throw cursor.failure("does not start with GGUF");
  if (const auto version = cursor.read<std::uint32_t>(); version != 2 && version != 3)
    throw cursor.failure(text("has version {}, but only the little-endian versions 2 and 3 are supported", version));
  const auto tensors = cursor.read<std::uint64_t>();
  const auto keys = cursor.read<std::uint64_t>();
  if (std::max(tensors, keys) > max_records)
    throw cursor.failure(text("counts {} tensors and {} keys, but the limit is {}", tensors, keys, max_records));
  Json values = Json::object();
  for (std::uint64_t i = 0; i < keys; ++i) {
    const std::size_t start = cursor.position();
    const std::string key = cursor.name("key", i);
    cursor.keeps_lists = with_vocabulary && key.starts_with("tokenizer.");
    values[key] = cursor.value(cursor.read<std::uint32_t>());
    if (records != nullptr) records->emplace_back(key, cursor.head.substr(start, cursor.position() - start));
  }
  return {std::move(values), tensors};
}

std::pair<Json, std::vector<Record>> read_header(Cursor& cursor) {
  auto [values, tensors] = read_metadata(cursor, false);
  std::vector<Record> records;
  for (std::uint64_t i = 0; i < tensors; ++i) records.push_back(read_record(cursor, i));
  return {std::move(values), std::move(records)};
}

}  // namespace

bool is_gguf(const InputFile& file) { return file.head(4) == "GGUF"; }

std::string gguf_header(const ReadAt& read, std::int64_t size) {
  Cursor cursor(read, size, "");
  try {
    read_header(cursor);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::system) throw;
  }
  return std::move(cursor.head);
}

std::string gguf_vocabulary(const InputFile& file) {
  Cursor cursor(std::bind_front(&InputFile::read, &file), file.size(), file.path);
  return read_metadata(cursor, true).first.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::vector<std::pair<std::string, std::string>> gguf_records(const InputFile& file) {
  Cursor cursor(std::bind_front(&InputFile::read, &file), file.size(), file.path);
  std::vector<std::pair<std::string, std::string>> records;
  read_metadata(cursor, false, &records);
  return records;
}

std::uint32_t ggml_type_number(std::string_view name) {
  return std::ranges::find(type_names, name) - type_names.begin();
}

Settings read_gguf(const std::shared_ptr<FileImage>& image, Entries& entries) {
  const std::filesystem::path& path = image->file.path;
  Cursor cursor(std::bind_front(&InputFile::read, &image->file), image->file.size(), path);
  auto [values, records] = read_header(cursor);
  Settings metadata(std::move(values), text("'{}'", path.string()));
  const std::int64_t alignment = metadata["general.alignment"].integer(32);
  if (!is_power_of_two(alignment) || alignment > 1 << 30)
    throw metadata["general.alignment"].refusal("it must be a power of two, up to 2^30");
  std::ranges::stable_sort(records, {}, &Record::offset);
  const std::size_t start = round_up(static_cast<std::int64_t>(cursor.position()), alignment);
  const std::span bytes = image->bytes().subspan(std::min(start, image->bytes().size()));
  Cursor data({}, bytes.size(), path);
  for (const Record& record : records) {
    data.subject = text("the tensor '{}'", record.name);
    const std::int64_t wanted = round_up(static_cast<std::int64_t>(data.position()), alignment);
    if (std::cmp_not_equal(record.offset, wanted))
      throw data.failure(text("has the offset {}, but the tensors before it leave it {}", record.offset, wanted));
    data.skip(record.offset - data.position());
    add_tensor(record, bytes.subspan(data.skip(record.size), record.size), image, entries);
  }
  return metadata;
}

void apply_global_scales(Entries& entries, std::optional<std::string_view> except) {
  for (auto& [name, weight] : entries) {
    const auto scale = weight.kind == "NVFP4" ? entries.find(name + ".scale") : entries.end();
    if (scale == entries.end() || (except && scale->first.ends_with(*except))) continue;
    const ArrayView& view = scale->second.array.view;
    if (view.dtype != DType::float32 || scale->second.open ||
        (view.shape != Shape{1} && view.shape != Shape{std::max<std::int64_t>(weight.experts, 1)}))
      throw value_error("'{}' in '{}' must be one float32, or one for each expert", scale->first, scale->second.file);
    std::vector<float> factors(view.shape[0]);
    std::memcpy(factors.data(), open_array(scale->second).view.data, factors.size() * sizeof(float));
    if (!std::ranges::all_of(factors, [](float factor) { return std::isfinite(factor); }))
      throw value_error("'{}' in '{}' holds a number that is not finite", scale->first, scale->second.file);
    weight = with_global_scales(weight, factors);
    entries.erase(scale);
  }
}

}  // namespace bitlathe::checkpoints
