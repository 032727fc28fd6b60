#include "checkpoints/gguf_writer.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "checkpoints/choice.hpp"
#include "checkpoints/gguf_blocks.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::checkpoints {
namespace {

constexpr std::int64_t gguf_alignment = 32;
constexpr std::string_view writer_key = "quantize.tool";
constexpr std::string_view writer_name = "bitlathe";

// llama.cpp's names for whole files, which it only shows. A mixture has that of its commonest type.
constexpr std::array<std::pair<std::string_view, std::uint32_t>, 12> file_types{{{"Q4_0", 2},
                                                                                 {"Q4_1", 3},
                                                                                 {"Q8_0", 7},
                                                                                 {"Q5_0", 8},
                                                                                 {"Q5_1", 9},
                                                                                 {"Q2_K", 10},
                                                                                 {"Q3_K", 12},
                                                                                 {"Q4_K", 15},
                                                                                 {"Q5_K", 17},
                                                                                 {"Q6_K", 18},
                                                                                 {"IQ4_NL", 25},
                                                                                 {"IQ4_XS", 30}}};

template <typename Number>
std::string encoded(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string encoded_text(std::string_view text) { return encoded<std::uint64_t>(text.size()).append(text); }

std::string tensor_record(const std::string& name, const Shape& shape, std::uint32_t type, std::uint64_t offset) {
  std::string record = encoded_text(name) + encoded<std::uint32_t>(shape.size());
  for (auto extent = shape.rbegin(); extent != shape.rend(); ++extent) record += encoded(*extent);
  return record + encoded(type) + encoded(offset);
}

// A block is its parts' bits in another order, some of them inverted. So the order is found by unpacking each bit
// alone.
class BlockPacker {
 public:
  explicit BlockPacker(const BlockType& type) : type_(&type), scheme_(scheme_of(type, {1, type.weights})) {
    blank_ = unpacked(std::vector<std::uint8_t>(type.size));
    for (int bit = 0; bit < 8 * type.size; ++bit) {
      std::vector<std::uint8_t> block(type.size);
      block[bit / 8] = 1 << bit % 8;
      const std::vector<Code> numbers = unpacked(block);
      const auto number = static_cast<int>(std::ranges::mismatch(numbers, blank_).in1 - numbers.begin());
      const int place = std::countr_zero<Code>(numbers[number] ^ blank_[number]);
      if (Field* last = bit % 8 > 0 ? &fields_.back() : nullptr;
          last != nullptr && last->number == number && last->from + last->bits == place) {
        ++last->bits;
      } else {
        fields_.push_back({number, place, bit, 1});
      }
    }
  }

  void pack(Slab& slab, const Scheme& scheme, std::span<char> blocks) const {
    std::vector<Code> numbers;
    for (std::int64_t i = 0; i * type_->size < std::ssize(blocks); ++i) {
      list_numbers(parts_in(slab, scheme, *type_, i), numbers);
      auto* block = reinterpret_cast<std::uint8_t*>(&blocks[i * type_->size]);
      for (const auto [number, from, to, bits] : fields_)
        block[to / 8] |= ((numbers[number] ^ blank_[number]) >> from & ((1 << bits) - 1)) << to % 8;
    }
  }

 private:
  struct Field {
    int number;
    int from;  // a bit of that
    int to;    // a bit of the block
    int bits;
  };

  void list_numbers(const Parts& parts, std::vector<Code>& numbers) const {
    numbers.assign(parts.codes, parts.codes + type_->weights);
    numbers.insert(numbers.end(), parts.sub_codes, parts.sub_codes + scheme_.sub_blocks());
    std::memcpy(&numbers.emplace_back(), parts.scales, sizeof(Code));
    if (type_->offsets) std::memcpy(&numbers.emplace_back(), parts.offsets, sizeof(Code));
  }

  [[nodiscard]] std::vector<Code> unpacked(const std::vector<std::uint8_t>& block) const {
    Slab slab(scheme_, 1);
    type_->unpack(block.data(), parts_in(slab, scheme_, *type_, 0));
    std::vector<Code> numbers;
    list_numbers(parts_in(slab, scheme_, *type_, 0), numbers);
    return numbers;
  }

  const BlockType* type_;
  Scheme scheme_;
  std::vector<Code> blank_;  // the numbers of a block of zeros
  std::vector<Field> fields_;
};

Shape stored_shape(const std::string& name, const Entry& entry) {
  return entry.open ? describe_weight(name, entry).shape : entry.array.view.shape;
}

}  // namespace

GgufWriter::GgufWriter(const std::filesystem::path& path, const Checkpoint& source) : file_(path) {
  metadata_ = gguf_records(InputFile(numbered_like(source.entries.begin()->second.file)[0]));
  std::erase_if(metadata_, [](const auto& record) {
    return matches_any(record.first, {"split.*", "quantize.*", "general.alignment", "general.file_type",
                                      "general.quantization_version"});
  });
  data_start_ = std::ssize(header());
  for (const auto& [name, entry] : source.entries) {
    if (entry.kind == "NVFP4") throw value_error("'{}' in '{}' is NVFP4, which is not written", name, entry.file);
    data_start_ += std::ssize(tensor_record(entry.open ? name + ".weight" : name, stored_shape(name, entry), 0, 0));
  }
  data_start_ = round_up(data_start_, gguf_alignment);
}

bool GgufWriter::has_written(const Settings& metadata) { return metadata[writer_key].word() == writer_name; }

void GgufWriter::add_record(const std::string& name, const Shape& shape, std::string_view type) {
  records_ += tensor_record(name, shape, ggml_type_number(type), data_size_);
  ++tensors_;
  weights_by_type_[std::string(type)] += element_count(shape);
}

void GgufWriter::append(std::string_view bytes) {
  file_.write(data_start_ + data_size_, bytes);
  const std::int64_t end = data_size_ + std::ssize(bytes);
  data_size_ = round_up(end, gguf_alignment);
  file_.write(data_start_ + end, std::string(data_size_ - end, '\0'));
}

void GgufWriter::copy(const std::string& name, const Entry& entry) {
  add_record(entry.open ? name + ".weight" : name, stored_shape(name, entry), entry.kind);
  const auto& [image, bytes, are_codes] = entry.stored.at(0);
  const std::shared_ptr<void> holder = image->load(bytes);
  append({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

void GgufWriter::add(const std::string& module, const WeightSource& weight) {
  const BlockType* type = block_type_of(weight.scheme);
  if (type == nullptr)
    throw value_error("the weights of '{}' are too large or too small for GGUF's float16 scales", module);
  const BlockPacker packer(*type);
  const std::int64_t rows = element_count(weight.shape) / weight.scheme.columns;
  const std::int64_t row_size = weight.scheme.columns / type->weights * type->size;
  std::string bytes(rows * row_size, '\0');
  cpu::parallel_for(rows, [&](std::int64_t row) {
    Slab slab = weight.slab(row, 1);
    packer.pack(slab, weight.scheme, std::span(bytes).subspan(row * row_size, row_size));
  });
  add_record(module + ".weight", weight.shape, type->name);
  append(bytes);
}

std::string GgufWriter::header() const {
  constexpr std::uint32_t uint32_value = 4;
  constexpr std::uint32_t text_value = 8;
  const auto* commonest = std::ranges::max_element(file_types, {}, [&](const auto& type) {
    const auto found = weights_by_type_.find(type.first);
    return found != weights_by_type_.end() ? found->second : 0;
  });
  const std::array added{
      encoded_text("general.file_type") + encoded(uint32_value) + encoded(commonest->second),
      encoded_text("general.quantization_version") + encoded(uint32_value) + encoded<std::uint32_t>(2),
      encoded_text(writer_key) + encoded(text_value) + encoded_text(writer_name)};
  return "GGUF" + encoded<std::uint32_t>(3) + encoded(tensors_) +
         encoded<std::uint64_t>(metadata_.size() + added.size()) +
         join(metadata_, "", [](const auto& record) { return record.second; }) + join(added, "") + records_;
}

void GgufWriter::finish() {
  std::string start = header();
  if (round_up(std::ssize(start), gguf_alignment) != data_start_)
    throw value_error("the new file does not have the tensors of its source");
  start.resize(data_start_);
  file_.write(0, start);
  file_.commit();
}

}  // namespace bitlathe::checkpoints
