// The field numbers are those of onnx.proto.
#include "graph/onnx/file.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <protozero/pbf_reader.hpp>
#include <set>

#include "base/support/error.hpp"
#include "base/support/input_file.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "graph/indices.hpp"

namespace bitlathe::graph::onnx {
namespace {

namespace fs = std::filesystem;
using protozero::pbf_wire_type;

constexpr std::int64_t largest_message = (std::int64_t{1} << 31) - 1;

std::optional<Type> find_type(std::int64_t number) {
  using enum DType;
  static const std::map<std::int64_t, Type> types{
      {1, {float32}},   {2, {uint8}},     {3, {int8}},     {4, {uint16}},    {5, {int16}},   {6, {int32}},
      {7, {int64}},     {9, {boolean}},   {10, {float16}}, {11, {float64}},  {12, {uint32}}, {13, {uint64}},
      {16, {bfloat16}}, {21, {uint8, 4}}, {22, {int8, 4}}, {25, {uint8, 2}}, {26, {int8, 2}}};
  const auto found = types.find(number);
  return found != types.end() ? std::optional(found->second) : std::nullopt;
}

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

std::vector<Field> fields_of(std::string_view message) {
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
Field field_in(std::string_view message, std::uint32_t tag) {
  Field found{0};
  for (const Field& field : fields_of(message)) found = field.tag == tag ? field : found;
  return found;
}

Port port_in(std::string_view message) {
  const std::string_view tensor = field_in(field_in(message, 2).bytes, 1).bytes;
  Port port{field_in(message, 1).string(), field_in(tensor, 1).integer()};
  const Field shape = field_in(tensor, 2);
  if (shape.tag != 0) port.shape.emplace();
  for (const Field& dimension : fields_of(shape.bytes)) {
    const Field extent = field_in(dimension.bytes, 1);
    port.shape->push_back(extent.tag != 0 ? std::max<std::int64_t>(extent.integer(), -1) : -1);
    port.symbols.push_back(field_in(dimension.bytes, 2).string());
  }
  return port;
}

class Reader {
 public:
  explicit Reader(const Opener& open) : open_(&open), parts_{{"", open("")}}, main_(parts_[""]) {}

  File read() {
    File file;
    const Field graph = field_in(letters_in(main_), 7);
    for (const Field& field : fields_of(letters_in(main_))) {
      if (field.tag == 8 && is_own_domain(field_in(field.bytes, 1).bytes))
        file.opset = field_in(field.bytes, 2).integer();
    }
    if (graph.tag == 0) throw value_error("it has no graph");
    for (const Field& field : fields_of(graph.bytes)) {
      if (field.tag == 1) file.nodes.push_back(node_in(field.bytes));
      if (field.tag == 5) file.initializers.push_back(data_in(field.bytes));
      if (field.tag == 11 || field.tag == 12)
        (field.tag == 11 ? file.inputs : file.outputs).push_back(port_in(field.bytes));
      if (field.tag == 15) throw value_error("sparse initializers are not supported");
    }
    file.parts = parts_;
    return file;
  }

 private:
  static bool is_own_domain(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

  Node node_in(std::string_view message) {
    Node node;
    std::string domain;
    for (const Field& field : fields_of(message)) {
      if (field.tag == 1 || field.tag == 2) (field.tag == 1 ? node.inputs : node.outputs).push_back(field.string());
      if (field.tag == 3 || field.tag == 4) (field.tag == 3 ? node.name : node.type) = field.string();
      if (field.tag == 5) node.attributes[field_in(field.bytes, 1).string()] = attribute_in(field.bytes);
      if (field.tag == 7 && !is_own_domain(field.bytes)) domain = field.string() + ".";
    }
    node.type.insert(0, domain);
    return node;
  }

  Attribute attribute_in(std::string_view message) {
    Attribute attribute;
    Shape reals;
    for (const Field& field : fields_of(message)) {
      if (field.tag == 2 || field.tag == 7) field.append_to(reals, 4);
      if (field.tag == 3 || field.tag == 8) field.append_to(attribute.integers);
      if (field.tag == 4) attribute.word = field.string();
      if (field.tag == 5) attribute.tensor = data_in(field.bytes);
    }
    const std::int64_t type = field_in(message, 20).integer();  // some writers leave out a value of 0
    if (type == 1 || type == 2) (type == 1 ? reals : attribute.integers).resize(1);
    for (const std::int64_t bits : reals)
      attribute.reals.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
    return attribute;
  }

  std::pair<std::string_view, std::shared_ptr<void>> external(const std::string& name,
                                                              std::map<std::string, std::string>& entries,
                                                              std::int64_t size) {
    const fs::path location = fs::path(entries["location"]).lexically_normal();
    if (location.empty() || location.is_absolute() || *location.begin() == "..")
      throw value_error("the data of '{}' is in '{}', which is not within the model's folder", name, location.string());
    const Array& file = parts_.contains(location) ? parts_[location] : parts_[location] = (*open_)(location);
    const auto number = [&](const char* key, std::int64_t otherwise) {
      return entries.contains(key) ? parse_integer(entries[key]).value_or(-1) : otherwise;
    };
    const auto [offset, length] = std::pair(number("offset", 0), number("length", size));
    if (offset < 0 || length < 0 || length > file.view.shape[0] - offset)
      throw value_error("the data of '{}' lies outside the {} bytes of '{}'", name, file.view.shape[0],
                        location.string());
    return {letters_in(file).substr(offset, length), file.memory};
  }

  Data data_in(std::string_view message) {
    Data data{field_in(message, 8).string(), field_in(message, 2).integer()};
    Shape numbers;
    std::map<std::string, std::string> entries;
    for (const Field& field : fields_of(message)) {
      if (field.tag == 1) field.append_to(data.shape);
      if (field.tag == 4 || field.tag == 10) field.append_to(numbers, field.tag == 4 ? 4 : 8);
      if (field.tag == 5 || field.tag == 7 || field.tag == 11) field.append_to(numbers);
      if (field.tag == 13) entries[field_in(field.bytes, 1).string()] = field_in(field.bytes, 2).string();
    }
    const std::optional<Type> type = find_type(data.type);
    if (!type) return data;
    std::int64_t count = 1;
    for (const std::int64_t extent : data.shape) {
      if (extent < 0) throw value_error("'{}' has the shape {}", data.name, bracketed(data.shape));
      count = product(count, extent);
    }
    ArrayView& view = data.array.view;
    view = type->bits == 0 ? ArrayView{nullptr, type->dtype, data.shape}
                           : ArrayView{nullptr, DType::uint8, {ceil_div(count * type->bits, 8)}};
    const std::int64_t size = type->bits == 0 ? count * size_of(view.dtype) : view.shape[0];
    std::string_view bytes = field_in(message, 9).bytes;
    data.array.memory = main_.memory;
    if (field_in(message, 14).integer() == 1) {
      std::tie(bytes, data.array.memory) = external(data.name, entries, size);
    } else if (bytes.empty()) {
      const auto held = std::make_shared<std::string>();
      for (const std::int64_t& bits : numbers) held->append(reinterpret_cast<const char*>(&bits), size_of(view.dtype));
      std::tie(bytes, data.array.memory) = std::pair(std::string_view(*held), held);
    }
    if (std::ssize(bytes) != size) {
      throw value_error("'{}' has {} bytes, but its type and its shape {} need {}", data.name, bytes.size(),
                        bracketed(data.shape), size);
    }
    view.data = const_cast<char*>(bytes.data());
    return data;
  }

  const Opener* open_;
  std::map<std::string, Array> parts_;
  Array main_;
};

void sort_nodes(File& file) {
  constexpr int from_outside = -1;
  std::map<std::string, int> makers;
  for (const Data& data : file.initializers) makers[data.name] = from_outside;
  std::erase_if(file.inputs, [&](const Port& port) { return !makers.emplace(port.name, from_outside).second; });
  for (int i = 0; i < std::ssize(file.nodes); ++i) {
    for (const std::string& name : file.nodes[i].outputs) {
      if (!name.empty() && !makers.emplace(name, i).second) throw value_error("it defines '{}' twice", name);
    }
  }
  enum class State : std::uint8_t { unseen, open, done };
  std::vector<State> states(file.nodes.size());
  std::vector<std::pair<int, std::size_t>> path;  // a node, and how many of its inputs have been followed
  const auto follow = [&](const std::string& name) {
    const auto found = makers.find(name);
    if (found == makers.end()) throw value_error("it uses '{}', but nothing defines that", name);
    if (found->second == from_outside || states[found->second] == State::done) return;
    if (states[found->second] == State::open) throw value_error("it has a cycle: '{}' is made from itself", name);
    states[path.emplace_back(found->second, 0).first] = State::open;
  };
  std::vector<Node> sorted;
  for (const Port& output : file.outputs) {
    for (follow(output.name); !path.empty();) {
      Node& node = file.nodes[path.back().first];
      if (const std::size_t next = path.back().second++; next < node.inputs.size()) {
        if (!node.inputs[next].empty()) follow(node.inputs[next]);
        continue;
      }
      states[path.back().first] = State::done;
      sorted.push_back(std::move(node));
      path.pop_back();
    }
  }
  file.nodes = std::move(sorted);
}

}  // namespace

Type type_numbered(std::int64_t number) {
  static const std::map<std::int64_t, std::string_view> others{{0, "a sequence, map or optional"},
                                                               {8, "string"},
                                                               {14, "complex64"},
                                                               {15, "complex128"},
                                                               {17, "float8e4m3fn"},
                                                               {18, "float8e4m3fnuz"},
                                                               {19, "float8e5m2"},
                                                               {20, "float8e5m2fnuz"},
                                                               {23, "float4e2m1"},
                                                               {24, "float8e8m0"}};
  if (const std::optional<Type> type = find_type(number)) return *type;
  throw type_error("{} is not supported",
                   others.contains(number) ? std::string(others.at(number)) : text("the element type {}", number));
}

Opener files_at(const fs::path& path) {
  return [path](const std::string& location) {
    const InputFile file(location.empty() ? path : path.parent_path() / location);
    if (location.empty() && file.size() > largest_message)
      throw value_error("it has {} bytes, and protobuf allows {}", file.size(), largest_message);
    return file.contents();
  };
}

File read(const fs::path& path, const Opener& open) try {
  File file = Reader(open).read();
  if (file.outputs.empty()) throw value_error("it has no outputs");
  sort_nodes(file);
  return file;
} catch (const protozero::exception& error) {
  throw value_error("'{}' is damaged, or is no ONNX model (a saved model needs load_model): {}", path.string(),
                    error.what());
} catch (const Error& error) {
  if (error.kind() == ErrorKind::system) throw;
  throw value_error("'{}' is no valid ONNX model: {}", path.string(), error.what());
}

}  // namespace bitlathe::graph::onnx
