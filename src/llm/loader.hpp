#pragma once

#include "llm/model.hpp"

namespace bitlathe::llm {

// The checkpoint is as `checkpoints::name_as_model` leaves it. With no device, the result is only a description.
Decoder load_decoder(const checkpoints::Checkpoint& checkpoint, const LLMOptions& options, const Device::Facts& facts,
                     Device* device);

}  // namespace bitlathe::llm
