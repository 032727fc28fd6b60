// From a checkpoint to a device, with or without limits.
#pragma once

#include "bitlathe/checkpoint.hpp"
#include "checkpoints/checkpoint.hpp"
#include "runtime/device.hpp"

namespace bitlathe {

struct LoadRequest {
  std::filesystem::path path;  // in the mirror's folder, if there is one
  LoadLimits limits;
  checkpoints::Audit audit;
  std::shared_ptr<checkpoints::Mirror> mirror = {};
  std::string* config = nullptr;  // if given, tensors are as transformers has them, and it gets the model's
};

Tensors load(const LoadRequest& request, Device& device);

}  // namespace bitlathe
