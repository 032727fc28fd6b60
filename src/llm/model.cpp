#include "llm/model.hpp"

#include <algorithm>

namespace bitlathe::llm {

std::vector<Weight> Decoder::multiplied_weights() const {
  std::vector<const Linear*> all{&head, &layer_embeddings.projection};
  for (const Layer& layer : layers) {
    all.insert(all.end(),
               {&layer.projection, &layer.output, &layer.mlp.gate_up, &layer.mlp.down, &layer.experts.router,
                &layer.experts.stacks.gate_up, &layer.experts.stacks.down, &layer.input.gate, &layer.input.projection});
  }
  std::vector<Weight> weights;
  for (const Linear* linear : all)
    std::ranges::transform(linear->parts, std::back_inserter(weights), &Linear::Part::weight);
  return weights;
}

std::int64_t Decoder::bytes_read_per_token() const {
  std::int64_t size = 0;
  for (const Weight& weight : multiplied_weights())
    size +=
        weight.shape().size() == 3 ? weight.nbytes() / config.experts.count * config.experts.top_k : weight.nbytes();
  return size;
}

}  // namespace bitlathe::llm
