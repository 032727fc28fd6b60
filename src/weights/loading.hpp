// From a checkpoint to a device, with or without limits.
#pragma once

#include "bitlathe/checkpoint.hpp"
#include "checkpoints/checkpoint.hpp"
#include "runtime/device.hpp"
#include "runtime/tiers/store.hpp"

namespace bitlathe {

struct LoadRequest {
  std::filesystem::path path;  // in the mirror's folder, if there is one
  LoadLimits limits;
  checkpoints::Audit audit;
  std::shared_ptr<checkpoints::Mirror> mirror = {};
  std::string* config = nullptr;  // if given, tensors are as transformers has them, and it gets the model's
};

Tensors load(const LoadRequest& request, Device& device);

std::int64_t half_of_ram();  // in bytes. A GPU's weights take no more, unless a limit says so

// The limits with their defaults. The sizes of what is to be stored are yet to be added.
tiers::Store::Budget store_budget(const LoadLimits& limits, const Device& device);
std::shared_ptr<tiers::Store> new_store(Device& device, const tiers::Store::Budget& budget);

}  // namespace bitlathe
