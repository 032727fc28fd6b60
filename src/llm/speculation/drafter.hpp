// Speculative decoding. A drafter guesses a sequence's next tokens, and one step checks them all.
#pragma once

#include "llm/scheduler.hpp"

namespace bitlathe::llm {

// For `StepQueue::draft`.
using Drafter = std::function<void(std::span<const DraftRequest> requests, std::int64_t running)>;

Drafter new_drafter(const Decoder& target, const LLMOptions& options, Device& device, Stream stream);

}  // namespace bitlathe::llm
