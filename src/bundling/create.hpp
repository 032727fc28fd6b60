#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bitlathe/matmul.hpp"
#include "bitlathe/model.hpp"
#include "compiler/lang/lang.hpp"
#include "runtime/bundle/file.hpp"

namespace bitlathe::bundle {

// What is to be bundled. Each option bears on one kind of source.
struct Order {
  std::vector<std::string> sources;  // FORMAT:NxK or :ExNxK, a checkpoint, a kernel file or an ONNX file
  std::vector<std::string> targets;

  std::optional<std::int64_t> group_size = usual_group_size;
  std::vector<DType> dtypes = {};  // of x; or what a model is multiplied as
  std::int64_t max_m = 4096;
  WarmupOptions calls = {};
  std::optional<std::filesystem::path> tuning = {};
  std::vector<std::string> ignore = {};  // as for load

  lang::Constants constants = {};

  std::optional<std::string> weights = {};
  std::vector<std::vector<std::string>> extents = {};  // for each set of a model's shapes, such as "batch=8"
};

// It needs the targets' compilers, and no device.
Draft create(const Order& order, const std::function<void(std::size_t done, std::size_t count)>& progress);

}  // namespace bitlathe::bundle
