#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "bitlathe/array.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {

struct ModelOptions {
  std::string device = "cpu";
  std::optional<std::string> weights = {};  // a format, such as "int4", that constant matrices are rounded to
  DType dtype = DType::float32;             // what float32 is stored and multiplied as; inputs and outputs keep theirs
};

using NamedViews = std::map<std::string, ArrayView>;

// Memory for a dense array, on the model's device.
using Allocator = std::function<std::shared_ptr<void>(DType, const Shape&)>;

struct ModelRun {
  NamedViews out = {};  // where some of the outputs are to go; they may lie over inputs
  Stream stream = nullptr;
  bool wait = true;         // without it, a GPU's outputs are ready only for later work on the stream
  Allocator allocate = {};  // for the other outputs, unless they go to the host from a GPU
};

struct CompiledModel;

// An ONNX model. Copies are cheap. Threads may share one, and then take turns.
class Model {
 public:
  // If an input's shape is left open, kernels are compiled when it is run.
  static Model compile(const std::filesystem::path& path, const ModelOptions& options = {});

  // What `save` wrote. The file holds native code, so open only one that you trust.
  static Model load(const std::filesystem::path& path, std::string_view device = "cpu");

  // The model, its options, and the kernels for the shapes that it has met. The old file stays until the new is whole.
  void save(const std::filesystem::path& path) const;

  explicit Model(std::shared_ptr<CompiledModel> compiled) : compiled_(std::move(compiled)) {}

  [[nodiscard]] std::vector<std::string> inputs() const;
  [[nodiscard]] std::vector<std::string> outputs() const;

  // The outputs are on the host if all inputs are, and are ready when this returns.
  [[nodiscard]] std::map<std::string, Array> run(const NamedViews& inputs, Stream stream = nullptr) const;
  std::map<std::string, Array> run(const NamedViews& inputs, const ModelRun& options) const;

  // For the runs that did not. Throws if one of them met an index that is out of range.
  void wait() const;

 private:
  std::shared_ptr<CompiledModel> compiled_;
};

// As NumPy's. It runs where its first Weight is, or else its first array, unless `device` says otherwise.
Array einsum(std::string_view equation, const std::vector<std::variant<ArrayView, Weight>>& operands,
             std::string_view device = {}, Stream stream = nullptr);

}  // namespace bitlathe
