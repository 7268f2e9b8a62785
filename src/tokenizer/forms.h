// A reader for each form that a vocabulary comes in. Each gives the stages, the tokens that the form itself adds, and
// the roles and framing that go with it; read_pipeline() lays the settings over those. All throw UserError.
#pragma once

#include "tokenizer/pipeline.h"

namespace shardfit {

Pipeline read_json_form(const Path& path, const TokenizerSettings& settings);

// `path` is vocab.json, and merges.txt lies beside it.
Pipeline read_merges_form(const Path& path, const TokenizerSettings& settings);

// Lines of a token in base64 and its rank. `content` is that of `path`.
bool looks_like_ranks(std::string_view content);
Pipeline read_qwen_ranks(const Path& path, std::string_view content);
Pipeline read_glm4_ranks(const Path& path, std::string_view content, const TokenizerSettings& settings);

// SentencePiece models: ChatGLM-6B's, that of ChatGLM2 and 3, and any other.
Pipeline read_ice_text(const Path& path, std::string_view content, const TokenizerSettings& settings);
Pipeline read_chatglm_pieces(const Path& path, std::string_view content);
Pipeline read_plain_pieces(const Path& path, std::string content, const TokenizerSettings& settings);

}  // namespace shardfit
