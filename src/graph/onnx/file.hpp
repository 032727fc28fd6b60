// What an ONNX file holds. Tensors point into a copy of the file's bytes, so the file may change afterwards.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "graph/graph.hpp"

namespace bitlathe::graph::onnx {

// An element type. One of fewer than 8 bits is held in `dtype`, and packed in a file.
struct Type {
  DType dtype = DType::float32;
  int bits = 0;
};

// From ONNX's number for it. Throws if it is not supported.
Type type_numbered(std::int64_t number);

struct Data {
  std::string name;
  std::int64_t type = 0;
  Shape shape = {};
  Array array = {};                           // flat uint8, if the type is packed; empty if that is not supported
  std::optional<RoundedMatrix> rounded = {};  // in the place of that, in a saved model
  bool is_nested = false;                     // in a subgraph or an attribute, and so no initializer of the main graph
};

struct Body;

struct Attribute {
  Shape integers;
  std::vector<double> reals;
  std::vector<std::string> words;
  std::optional<Data> tensor;
  std::shared_ptr<Body> body;
};

struct Node {
  std::string type;  // with its domain and a dot first, unless that is ONNX's own
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;  // "" for one that nothing uses
  std::map<std::string, Attribute, std::less<>> attributes = {};
  std::string name = {};
  std::int64_t opset = 0;
  std::vector<std::string> captures = {};  // what its subgraphs use from outside

  [[nodiscard]] std::vector<std::string> uses() const;  // its inputs that are there, and then those
  [[nodiscard]] std::string operator_name() const { return type.substr(0, type.find('#')); }  // as the file has it
  [[nodiscard]] std::vector<Body*> bodies() const;
};

struct Port {
  std::string name;
  std::int64_t type = 0;                  // 0 if it is no tensor
  std::optional<Shape> shape = {};        // -1 for an extent that is left open
  std::vector<std::string> symbols = {};  // each extent's name, if it has one
};

// A graph or a subgraph. No two of a file define the same name, and functions are inlined.
struct Body {
  std::vector<Port> inputs = {};  // without those that are initializers too
  std::vector<Port> outputs = {};
  std::vector<Node> nodes = {};  // only those that the outputs need and that are no constants, each after its sources
};

struct File : Body {
  std::int64_t opset = 0;
  std::map<std::string, Data> initializers;
  std::vector<Node> constants;                // the nodes of all graphs that follow from those alone
  std::map<std::string, std::size_t> makers;  // of their outputs
  std::map<std::string, Array> parts;         // all that was opened

  std::set<std::string> needed_parts;  // for nested data

  // For each initializer, how many nodes and outputs read it. A constant node counts as its own readers do.
  [[nodiscard]] std::map<std::string, int> readers() const;

  [[nodiscard]] bool is_constant(const std::string& name) const {
    return initializers.contains(name) || makers.contains(name);
  }
};

// The input that random operators are given: two int64, of which the first follows the same course in each process.
inline constexpr const char* random_input = "#random";

// Gives the bytes of the model for "", and those of its external data for each location.
using Opener = std::function<Array(const std::string& location)>;
Opener files_at(const std::filesystem::path& path);

// `path` is what errors call it.
// `stored` has the data of initializers that the file has only described.
File read(const std::filesystem::path& path, const Opener& open, const std::map<std::string, Data>& stored = {});

// The model's bytes, with its main graph's initializers only described.
std::string without_initializers(const File& file);

}  // namespace bitlathe::graph::onnx
