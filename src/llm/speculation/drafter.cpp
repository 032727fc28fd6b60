#include "llm/speculation/drafter.hpp"

#include "base/support/text.hpp"
#include "llm/speculation/draft_model.hpp"
#include "llm/speculation/ngrams.hpp"

namespace bitlathe::llm {
namespace {

template <typename Kind>
Drafter shared(std::shared_ptr<Kind> drafter) {
  return std::bind_front(&Kind::draft, std::move(drafter));
}

}  // namespace

Drafter new_drafter(const Decoder& target, const LLMOptions& options, Device& device, Stream stream) {
  const std::string draft = options.draft.value_or("");
  if (normalized(draft) == "ngram") return shared(std::make_shared<NgramDrafter>(DraftCosts(target)));
  return shared(std::make_shared<DraftModel>(draft, target, options, device, stream));
}

}  // namespace bitlathe::llm
