// What an ONNX file holds. Tensors point into a copy of the file's bytes, so the file may change afterwards.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bitlathe/array.hpp"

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
  Array array = {};  // flat uint8, if the type is packed; empty if that is not supported
};

struct Attribute {
  Shape integers;
  std::vector<double> reals;
  std::string word;
  std::optional<Data> tensor;
};

struct Node {
  std::string name;
  std::string type;  // with its domain and a dot first, unless that is ONNX's own
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;
};

struct Port {
  std::string name;
  std::int64_t type = 0;                  // 0 if it is no tensor
  std::optional<Shape> shape = {};        // -1 for an extent that is left open
  std::vector<std::string> symbols = {};  // each extent's name, if it has one
};

struct File {
  std::int64_t opset = 0;
  std::vector<Port> inputs;  // without those that are initializers too
  std::vector<Port> outputs;
  std::vector<Data> initializers;
  std::vector<Node> nodes;             // only those that the outputs need, each after those that it needs
  std::map<std::string, Array> parts;  // all that was opened
};

// Gives the bytes of the model for "", and those of its external data for each location.
using Opener = std::function<Array(const std::string& location)>;
Opener files_at(const std::filesystem::path& path);

// `path` is what errors call it.
File read(const std::filesystem::path& path, const Opener& open);

}  // namespace bitlathe::graph::onnx
