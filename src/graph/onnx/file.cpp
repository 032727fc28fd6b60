// The field numbers are those of onnx.proto.
#include "graph/onnx/file.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <protozero/pbf_writer.hpp>
#include <ranges>
#include <set>

#include "base/support/error.hpp"
#include "base/support/input_file.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "graph/onnx/arrange.hpp"
#include "graph/onnx/protobuf.hpp"
#include "graph/polynomial.hpp"

namespace bitlathe::graph::onnx {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t largest_message = (std::int64_t{1} << 31) - 1;
constexpr int deepest = 64;                   // subgraphs and calls of functions, within each other
constexpr std::int64_t most_nodes = 1 << 20;  // once functions are inlined

std::optional<Type> find_type(std::int64_t number) {
  using enum DType;
  static const std::map<std::int64_t, Type> types{
      {1, {float32}},   {2, {uint8}},     {3, {int8}},     {4, {uint16}},    {5, {int16}},   {6, {int32}},
      {7, {int64}},     {9, {boolean}},   {10, {float16}}, {11, {float64}},  {12, {uint32}}, {13, {uint64}},
      {16, {bfloat16}}, {21, {uint8, 4}}, {22, {int8, 4}}, {25, {uint8, 2}}, {26, {int8, 2}}};
  const auto found = types.find(number);
  return found != types.end() ? std::optional(found->second) : std::nullopt;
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

bool is_own_domain(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

std::string full_name(std::string_view domain, std::string_view type) {
  return is_own_domain(domain) ? std::string(type) : text("{}.{}", domain, type);
}

// Of a model or a function, whose field with this tag lists them.
std::optional<std::int64_t> opset_in(std::string_view message, std::uint32_t tag) {
  for (const Field& field : fields_of(message)) {
    if (field.tag == tag && is_own_domain(field_in(field.bytes, 1).bytes)) return field_in(field.bytes, 2).integer();
  }
  return std::nullopt;
}

// The graph or the call of a function that is being read.
struct Scope {
  const Scope* outer = nullptr;  // of a subgraph
  std::int64_t opset = 0;
  int depth = 0;
  std::map<std::string, std::string, std::less<>> names = {};     // what those that it defines are called in the file
  std::map<std::string, Attribute, std::less<>> attributes = {};  // of the call

  [[nodiscard]] std::string resolved(std::string_view name) const {
    const auto found = names.find(name);
    return found != names.end() ? found->second : outer != nullptr ? outer->resolved(name) : std::string(name);
  }

  [[nodiscard]] const Attribute* argument(std::string_view name) const {
    const auto found = attributes.find(name);
    return found != attributes.end() ? &found->second : outer != nullptr ? outer->argument(name) : nullptr;
  }
};

class Reader {
 public:
  Reader(const Opener& open, const std::map<std::string, Data>& stored) : open_(&open), stored_(&stored) {}

  File read() {
    const std::string_view model = letters_in(main_);
    file_.opset = opset_in(model, 8).value_or(0);
    for (const Field& field : fields_of(model)) {
      if (field.tag != 25) continue;
      const std::string type = full_name(field_in(field.bytes, 10).bytes, field_in(field.bytes, 1).bytes);
      functions_[{type, field_in(field.bytes, 13).string()}] = field.bytes;
    }
    const Field graph = field_in(model, 7);
    if (graph.tag == 0) throw value_error("it has no graph");
    static_cast<Body&>(file_) = body_in(graph.bytes, {.opset = file_.opset});
    file_.parts = parts_;
    return std::move(file_);
  }

 private:
  // Those of the main graph stay as they are.
  void define(Scope& scope, std::string_view name) {
    if (scope.depth > 0 && !name.empty()) scope.names.try_emplace(std::string(name), text("{}#{}", name, ++renamed_));
  }

  void define_outputs(Scope& scope, std::string_view node) {
    for (const Field& field : fields_of(node)) {
      if (field.tag == 2) define(scope, field.bytes);
    }
  }

  Body body_in(std::string_view message, Scope scope) {
    const std::vector<Field> fields = fields_of(message);
    for (const Field& field : scope.depth > 0 ? fields : std::vector<Field>{}) {
      if (field.tag == 1) define_outputs(scope, field.bytes);
      if (field.tag == 5 || field.tag == 11) define(scope, field_in(field.bytes, field.tag == 5 ? 8 : 1).bytes);
    }
    Body body;
    for (const Field& field : fields) {
      if (field.tag == 1) add_node(body, field.bytes, scope);
      if (field.tag == 5) {
        const std::string name = scope.resolved(field_in(field.bytes, 8).bytes);
        file_.initializers[name] = data_in(field.bytes, scope.depth > 0);
      }
      if (field.tag == 11 || field.tag == 12) {
        Port& port = (field.tag == 11 ? body.inputs : body.outputs).emplace_back(port_in(field.bytes));
        port.name = scope.resolved(port.name);
      }
      if (field.tag == 15) throw value_error("sparse initializers are not supported");
    }
    return body;
  }

  void add_node(Body& body, std::string_view message, const Scope& scope) {
    if (scope.depth > deepest || ++node_count_ > most_nodes)
      throw value_error("it may have {} nodes, in subgraphs and functions up to {} deep", most_nodes, deepest);
    Node node{full_name(field_in(message, 7).bytes, field_in(message, 4).bytes), {}, {}, {}, {}, scope.opset};
    for (const Field& field : fields_of(message)) {
      if (field.tag == 1 || field.tag == 2)
        (field.tag == 1 ? node.inputs : node.outputs).push_back(scope.resolved(field.bytes));
      if (field.tag == 3) node.name = field.string();
      if (field.tag == 5) add_attribute(node.attributes, field.bytes, scope);
    }
    if (node.name.empty() && !node.outputs.empty()) node.name = node.outputs[0];
    const auto function = functions_.find({node.type, field_in(message, 8).string()});
    function != functions_.end() ? add_call(body, std::move(node), function->second, scope)
                                 : body.nodes.push_back(std::move(node));
  }

  void add_call(Body& body, Node call, std::string_view function, const Scope& caller) {
    Scope scope{
        nullptr, opset_in(function, 9).value_or(caller.opset), caller.depth + 1, {}, std::move(call.attributes)};
    const std::vector<Field> fields = fields_of(function);
    for (const Field& field : fields) {
      const std::size_t given = scope.names.size();
      if (field.tag == 4) scope.names[field.string()] = given < call.inputs.size() ? call.inputs[given] : "";
    }
    for (const Field& field : fields) {
      if (field.tag == 7) define_outputs(scope, field.bytes);
      if (field.tag == 11) add_attribute(scope.attributes, field.bytes, scope);
    }
    auto output = call.outputs.begin();
    for (const Field& field : fields) {
      if (field.tag == 7) add_node(body, field.bytes, scope);
      if (field.tag == 5 && output != call.outputs.end())
        body.nodes.push_back({"Identity", {scope.resolved(field.bytes)}, {*output++}, {}, call.name, scope.opset});
    }
  }

  // Unless one of its name is there.
  void add_attribute(std::map<std::string, Attribute, std::less<>>& all, std::string_view message, const Scope& scope) {
    const std::string name = field_in(message, 1).string();
    if (const Field reference = field_in(message, 21); !reference.bytes.empty()) {
      if (const Attribute* given = scope.argument(reference.bytes)) all.emplace(name, *given);
      return;
    }
    Attribute attribute;
    Shape reals;
    for (const Field& field : fields_of(message)) {
      if (field.tag == 2 || field.tag == 7) field.append_to(reals, 4);
      if (field.tag == 3 || field.tag == 8) field.append_to(attribute.integers);
      if (field.tag == 4 || field.tag == 9) attribute.words.push_back(field.string());
      if (field.tag == 5) attribute.tensor = data_in(field.bytes, true);
      if (field.tag == 6)
        attribute.body = std::make_shared<Body>(body_in(field.bytes, {&scope, scope.opset, scope.depth + 1}));
    }
    const std::int64_t type = field_in(message, 20).integer();  // some writers leave out a value of 0
    if (type == 1 || type == 2) (type == 1 ? reals : attribute.integers).resize(1);
    for (const std::int64_t bits : reals)
      attribute.reals.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
    all.emplace(name, std::move(attribute));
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

  Data data_in(std::string_view message, bool is_nested) {
    Data data{field_in(message, 8).string(), field_in(message, 2).integer()};
    data.is_nested = is_nested;
    const Data* stored = !is_nested && stored_->contains(data.name) ? &stored_->at(data.name) : nullptr;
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
    if (stored != nullptr && stored->rounded) {
      if (element_count(stored->rounded->weight.shape()) != count)
        throw value_error("'{}' has another shape", data.name);
      data.rounded = stored->rounded;
      return data;
    }
    ArrayView& view = data.array.view;
    view = type->bits == 0 ? ArrayView{nullptr, type->dtype, data.shape}
                           : ArrayView{nullptr, DType::uint8, {ceil_div(count * type->bits, 8)}};
    const std::int64_t size = type->bits == 0 ? count * size_of(view.dtype) : view.shape[0];
    std::string_view bytes = field_in(message, 9).bytes;
    data.array.memory = main_.memory;
    if (stored != nullptr) {
      std::tie(bytes, data.array.memory) = std::pair(letters_in(stored->array), stored->array.memory);
    } else if (field_in(message, 14).integer() == 1) {
      std::tie(bytes, data.array.memory) = external(data.name, entries, size);
      if (is_nested) file_.needed_parts.insert(fs::path(entries["location"]).lexically_normal());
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
  const std::map<std::string, Data>* stored_;
  Array main_ = (*open_)("");
  std::map<std::string, Array> parts_{{"", main_}};
  File file_;
  std::map<std::pair<std::string, std::string>, std::string_view> functions_;  // by their types and overloads
  std::int64_t node_count_ = 0;
  std::int64_t renamed_ = 0;
};

// A message with each field that has this tag changed. Its own numbers are all varints.
std::string with_changed(std::string_view message, std::uint32_t tag, std::string (*change)(std::string_view)) {
  std::string changed;
  protozero::pbf_writer writer(changed);
  for (const Field& field : fields_of(message)) {
    field.bits ? writer.add_uint64(field.tag, *field.bits)
               : writer.add_bytes(field.tag, field.tag == tag ? change(field.bytes) : field.string());
  }
  return changed;
}

// Its shape, type and name.
std::string description_of(std::string_view tensor) {
  std::string description;
  protozero::pbf_writer writer(description);
  for (const Field& field : fields_of(tensor)) {
    if (field.tag == 1 || field.tag == 2 || field.tag == 8)
      field.bits ? writer.add_uint64(field.tag, *field.bits) : writer.add_bytes(field.tag, field.string());
  }
  return description;
}

}  // namespace

std::vector<std::string> Node::uses() const {
  std::vector<std::string> all = inputs;
  std::erase(all, "");
  all.insert(all.end(), captures.begin(), captures.end());
  return all;
}

std::vector<Body*> Node::bodies() const {
  std::vector<Body*> all;
  for (const auto& [key, attribute] : attributes) {
    if (attribute.body) all.push_back(attribute.body.get());
  }
  return all;
}

std::map<std::string, int> File::readers() const {
  std::map<std::string, int> counts;
  const auto add = [&](const auto& again, const Body& body) -> void {
    for (const Port& port : body.outputs) ++counts[port.name];
    for (const Node& node : body.nodes) {
      for (const std::string& name : node.inputs) ++counts[name];
      for (const Body* inner : node.bodies()) again(again, *inner);
    }
  };
  add(add, *this);
  for (const Node& node : std::views::reverse(constants)) {
    for (const std::string& name : node.inputs) {
      for (const std::string& output : node.outputs) counts[name] += output.empty() ? 0 : counts[output];
    }
  }
  return counts;
}

std::string without_initializers(const File& file) {
  return with_changed(letters_in(file.parts.at("")), 7,
                      [](std::string_view graph) { return with_changed(graph, 5, description_of); });
}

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

File read(const fs::path& path, const Opener& open, const std::map<std::string, Data>& stored) try {
  File file = Reader(open, stored).read();
  if (file.outputs.empty()) throw value_error("it has no outputs");
  arrange(file);
  return file;
} catch (const protozero::exception& error) {
  throw value_error("'{}' is damaged, or is no ONNX model (a saved model needs load_model): {}", path.string(),
                    error.what());
} catch (const Error& error) {
  if (error.kind() == ErrorKind::system) throw;
  throw value_error("'{}' is no valid ONNX model: {}", path.string(), error.what());
}

}  // namespace bitlathe::graph::onnx
