// Messages as lists of fields, which point into their bytes.
#pragma once

#include <cstring>
#include <optional>
#include <protozero/pbf_reader.hpp>
#include <string>

#include "bitlathe/array.hpp"

namespace bitlathe::graph::onnx {

// One field of a message: a number's bits, or some bytes.
struct Field {
  std::uint32_t tag;
  std::optional<std::uint64_t> bits = {};
  std::string_view bytes = {};

  [[nodiscard]] std::int64_t integer() const { return static_cast<std::int64_t>(bits.value_or(0)); }
  [[nodiscard]] std::string string() const { return std::string(bytes); }

  // A repeated number comes alone or packed with others: in `size` bytes each, or with 0 as varints.
  void append_to(Shape& numbers, std::size_t size = 0) const {
    if (bits) numbers.push_back(integer());
    for (const char *next = bytes.data(), *end = next + bytes.size(); next != end; next += size) {
      if (end - next < static_cast<std::ptrdiff_t>(size)) throw protozero::end_of_buffer_exception();
      numbers.push_back(size == 0 ? static_cast<std::int64_t>(protozero::decode_varint(&next, end)) : 0);
      std::memcpy(&numbers.back(), next, size);
    }
  }
};

inline std::vector<Field> fields_of(std::string_view message) {
  using protozero::pbf_wire_type;
  std::vector<Field> fields;
  for (protozero::pbf_reader reader(message.data(), message.size()); reader.next();) {
    Field& field = fields.emplace_back(Field{reader.tag()});
    if (reader.wire_type() == pbf_wire_type::length_delimited) {
      const protozero::data_view view = reader.get_view();
      field.bytes = {view.data(), view.size()};
    } else {
      field.bits = reader.wire_type() == pbf_wire_type::varint    ? reader.get_uint64()
                   : reader.wire_type() == pbf_wire_type::fixed32 ? reader.get_fixed32()
                                                                  : reader.get_fixed64();
    }
  }
  return fields;
}

// The last one with this tag, or an empty one.
inline Field field_in(std::string_view message, std::uint32_t tag) {
  Field found{0};
  for (const Field& field : fields_of(message)) found = field.tag == tag ? field : found;
  return found;
}

}  // namespace bitlathe::graph::onnx
