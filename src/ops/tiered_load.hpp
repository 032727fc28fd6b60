// Loads a checkpoint one tensor at a time, within limits.
#pragma once

#include "bitlathe/checkpoint.hpp"
#include "formats/remote.hpp"
#include "runtime/device.hpp"

namespace bitlathe {

// "256MB" or "1.5 GiB", in bytes. Errors call it `name`.
std::int64_t size_named(std::string_view name, std::string_view given);

struct TieredLoad {
  std::filesystem::path path;  // in the mirror's folder, if there is one
  LoadLimits limits;
  std::shared_ptr<const formats::Mirror> mirror = {};
  std::string* config = nullptr;  // if given, tensors are as transformers has them, and it gets the model's
};

Tensors load(const TieredLoad& order, Device& device);

}  // namespace bitlathe
