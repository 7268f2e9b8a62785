// The templates of each dialect. Models were trained on these exact words, so every space counts.
#include "templates/chat_template.h"

namespace shardfit {
namespace {

Slot bos() { return {"", Slot::Kind::kBos}; }
Slot eos() { return {"", Slot::Kind::kEos}; }
Slot token(const char* text) { return {text, Slot::Kind::kToken}; }

constexpr const char* kHelpful = "You are a helpful assistant.";
constexpr const char* kQwenSystem = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.";
constexpr const char* kLlama2System =
    "You are a helpful, respectful and honest assistant. Always answer as helpfully as possible, while being safe. "
    "Your answers should not include any harmful, unethical, racist, sexist, toxic, dangerous, or illegal content. "
    "Please ensure that your responses are socially unbiased and positive in nature.\n\n"
    "If a question does not make any sense, or is not factually coherent, explain why instead of answering something "
    "not correct. If you don't know the answer to a question, please don't share false information.";

// A format in which each message is `open`, the role, `middle`, the text, `end` and `gap`.
struct Roles {
  std::string open;
  std::string middle;
  std::string end;
  std::string gap;
  std::vector<std::string> markers;  // The last is the signature.
  std::string assistant = "assistant";

  std::string header() const { return open + assistant + middle; }
  std::string message(const std::string& role, const std::string& text = "{x}") const {
    return open + role + middle + text + end + gap;
  }
  Slots prompt(const std::string& role, const std::string& text = "{x}") const {
    return {message(role, text) + header()};
  }
  Slots tool_response() const { return prompt("user", "<tool_response>\n{x}\n</tool_response>"); }

  ChatTemplate shared() const {
    return {.system = {message("system")},
            .user = prompt("user"),
            .answer_header = header(),
            .markers = markers,
            .signature = markers.back(),
            .stops = {end}};
  }
  ChatTemplate turns() const {
    ChatTemplate chat = shared();
    chat.assistant = {"{x}" + end + gap};
    chat.replaces_eos = true;
    return chat;
  }
  ChatTemplate joined() const {
    ChatTemplate chat = shared();
    chat.separator = {end + gap};
    chat.suffix = {end};
    chat.tool_style = ToolStyle::kNone;
    chat.before_calls = "";
    return chat;
  }
};

Roles chatml() { return {"<|im_start|>", "\n", "<|im_end|>", "\n", {"<|im_end|>", "<|im_start|>"}}; }
Roles llama3() {
  return {"<|start_header_id|>",
          "<|end_header_id|>\n\n",
          "<|eot_id|>",
          "",
          {"<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"}};
}
Roles gemma() {
  return {"<start_of_turn>", "\n", "<end_of_turn>", "\n", {"<end_of_turn>", "<start_of_turn>"}, "model"};
}
Roles phi3() { return {"<|", "|>\n", "<|end|>", "\n", {"<|user|>", "<|assistant|>", "<|end|>"}}; }
Roles phi4_mini() { return {"<|", "|>", "<|end|>", "", phi3().markers}; }
Roles phi4() { return {"<|im_start|>", "<|im_sep|>", "<|im_end|>", "", {"<|im_end|>", "<|im_start|>", "<|im_sep|>"}}; }

ChatTemplate deepseek() {
  return {.user = {"<｜User｜>{x}<｜Assistant｜>"},
          .answer_header = "<｜Assistant｜>",
          .markers = {"<｜User｜>", "<｜Assistant｜>"},
          .signature = "<｜Assistant｜>"};
}

// Neither dialect has it. `user` and `separator` frame each turn of a row that has several.
ChatTemplate chatglm6b() {
  return {.name = "chatglm6b",
          .assembly = Assembly::kOnePrefix,
          .system = {"{x}\n"},
          .user = {"[Round {round0}]\n问：{x}\n答："},
          .assistant = {token("[gMASK]"), token("<sop>")},
          .between_results = "\n",
          .markers = {"[gMASK]", "<sop>"},
          .signature = "[gMASK]<sop>",
          .separator = {"\n"},
          .suffix = {eos()}};
}

// Each entry is the current `chat` under a name, so a family's later entries list only what they change.
class Table {
 public:
  ChatTemplate chat;

  void add(const char* name) {
    entries_.push_back(chat);
    entries_.back().name = name;
  }
  std::vector<ChatTemplate> take() { return std::move(entries_); }

 private:
  std::vector<ChatTemplate> entries_;
};

std::vector<ChatTemplate> llama_factory_templates() {
  Table table;
  ChatTemplate& chat = table.chat;
  table.add("empty");
  chat = {.system = {"System: {x}", eos(), "\n"},
          .user = {"Human: {x}", eos(), "\nAssistant:"},
          .answer_header = "Assistant:",
          .assistant = {"{x}", eos(), "\n"},
          .signature = "Human: "};
  table.add("default");
  chat = {.user = {"### Instruction:\n{x}\n\n### Response:\n"},
          .answer_header = "### Response:\n",
          .assistant = {"{x}", eos(), "\n\n"},
          .default_system =
              "Below is an instruction that describes a task. Write a response that appropriately completes the "
              "request.\n\n",
          .signature = "### Instruction:"};
  table.add("alpaca");

  chat = chatml().turns();
  chat.observation = chatml().prompt("tool");
  chat.stops.emplace_back("<|im_start|>");
  table.add("chatml");
  chat = chatml().turns();
  chat.replaces_eos = false;
  table.add("smollm");
  chat.default_system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face.";
  table.add("smollm2");
  chat = chatml().turns();
  chat.observation = chatml().tool_response();
  chat.tool_style = ToolStyle::kQwen;
  chat.default_system = kQwenSystem;
  table.add("qwen");
  chat.default_system = "";
  table.add("qwen3_nothink");
  chat.thinking = Thinking::kHybrid;
  table.add("qwen3");

  chat = deepseek();
  chat.prefix = {bos()};
  chat.assistant = {"{x}", eos()};
  table.add("deepseek3");
  chat.thinking = Thinking::kHybrid;
  table.add("deepseekr1");

  chat = {.system = {"<<SYS>>\n{x}\n<</SYS>>\n\n"},
          .user = {bos(), "[INST] {x} [/INST]"},
          .assistant = {"{x}", eos()},
          .system_place = SystemPlace::kFirstPrompt,
          .signature = "[INST]"};
  table.add("llama2");
  chat.prefix = {bos()};
  chat.system = {"{x}\n\n"};
  chat.tool_style = ToolStyle::kMistral;
  chat.user = {"[INST]{x}[/INST]"};
  chat.observation = {R"([TOOL_RESULTS]{"content": {x}}[/TOOL_RESULTS])"};
  chat.call = {"[TOOL_CALLS]{x}", eos()};
  chat.before_calls = "[TOOL_CALLS]";
  table.add("ministral");
  chat.user = {"[INST] {x}[/INST]"};
  chat.observation = {R"([TOOL_RESULTS] {"content": {x}}[/TOOL_RESULTS])"};
  chat.assistant = {" {x}", eos()};
  chat.call = {"[TOOL_CALLS] {x}", eos()};
  chat.before_calls = "[TOOL_CALLS] ";
  table.add("mistral");

  chat = llama3().turns();
  chat.prefix = {bos()};
  chat.observation = llama3().prompt("ipython");
  chat.tool_style = ToolStyle::kLlama3;
  chat.stops.emplace_back("<|eom_id|>");
  table.add("llama3");

  chat = gemma().turns();
  chat.prefix = {bos()};
  chat.system = {"{x}\n\n"};
  chat.system_place = SystemPlace::kFirstPrompt;
  chat.observation = gemma().prompt("tool");
  table.add("gemma");
  table.add("gemma3");
  chat.replaces_eos = false;
  chat.efficient_eos = true;
  table.add("gemma2");

  chat = phi3().turns();
  table.add("phi");
  chat = phi4().turns();
  table.add("phi4");
  chat = phi4_mini().turns();
  chat.tool_style = ToolStyle::kPhi4Mini;
  table.add("phi4_mini");

  chat = chatglm6b();
  table.add("chatglm6b");
  chat = {.prefix = {token("[gMASK]"), token("sop")},
          .user = {"[Round {round0}]\n\n问：{x}\n\n答："},
          .answer_header = "答：",
          .markers = {"[gMASK]", "sop"},
          .signature = "[Round",
          .efficient_eos = true};
  table.add("chatglm2");
  chat.system = {token("<|system|>"), "\n", "{x}"};
  chat.user = {token("<|user|>"), "\n", "{x}", token("<|assistant|>")};
  chat.observation = {token("<|observation|>"), "\n", "{x}", token("<|assistant|>")};
  chat.answer_header = "<|assistant|>";
  chat.assistant = {"\n", "{x}"};
  chat.call = {"{x}"};
  chat.before_calls = "<|assistant|>";
  chat.tool_style = ToolStyle::kGlm;
  chat.markers = {"[gMASK]", "sop", "<|user|>", "<|assistant|>"};
  chat.signature = "[gMASK]sop";
  chat.stops = {"<|user|>", "<|observation|>"};
  table.add("chatglm3");
  chat.prefix = {"[gMASK]<sop>"};
  chat.system = {"<|system|>\n{x}"};
  chat.user = {"<|user|>\n{x}<|assistant|>"};
  chat.observation = {"<|observation|>\n{x}<|assistant|>"};
  chat.assistant = {"\n{x}"};
  chat.markers = {"[gMASK]", "<sop>", "<|user|>", "<|assistant|>"};
  chat.signature = "[gMASK]<sop>";
  table.add("glm4");
  return table.take();
}

std::vector<ChatTemplate> swift_templates() {
  Table table;
  ChatTemplate& chat = table.chat;
  chat = {.system_place = SystemPlace::kNowhere,
          .tool_style = ToolStyle::kNone,
          .suffix = {eos()},
          .uses_framing = true,
          .last_turn_only = true};
  table.add("dummy");
  chat = {.system = {"{x}\n\n"},
          .user = {"### Human:\n{x}\n\n### Assistant:\n"},
          .answer_header = "### Assistant:\n",
          .default_system = kHelpful,
          .tool_style = ToolStyle::kNone,
          .signature = "### Human:",
          .separator = {"\n\n"},
          .suffix = {eos()},
          .uses_framing = true};
  table.add("default");
  chat = {.system = {"{x} "},
          .system_place = SystemPlace::kFirstPrompt,
          .tool_style = ToolStyle::kNone,
          .markers = {"<|endoftext|>"},
          .stops = {"<|endoftext|>"},
          .suffix = {"<|endoftext|>"},
          .answers_itself = true};
  table.add("qwen3_emb");

  chat = chatml().joined();
  chat.suffix = chat.separator;
  chat.uses_framing = true;
  table.add("chatml");
  chat.uses_framing = false;
  chat.observation = chatml().tool_response();
  chat.tool_style = ToolStyle::kHermes;
  chat.stops.emplace_back("<|endoftext|>");
  chat.default_system = kHelpful;
  table.add("qwen");
  chat.default_system = kQwenSystem;
  table.add("qwen2_5");
  chat.default_system = "Please reason step by step, and put your final answer within \\boxed{}.";
  table.add("qwen2_5_math");
  chat.default_system = "";
  table.add("qwen3_nothinking");
  chat.thinking = Thinking::kAlways;
  chat.open_answer = kThoughtOpen;
  table.add("qwen3_thinking");
  chat.thinking = Thinking::kHybrid;
  chat.open_answer = kEmptyThought;
  table.add("qwen3");

  chat = deepseek();
  chat.prefix = {"<｜begin▁of▁sentence｜>"};
  chat.separator = chat.suffix = {"<｜end▁of▁sentence｜>"};
  chat.stops = {"<｜end▁of▁sentence｜>"};
  chat.tool_style = ToolStyle::kNone;
  table.add("deepseek_v2_5");
  chat.thinking = Thinking::kAlways;
  chat.open_answer = kThoughtOpen;
  table.add("deepseek_r1");

  chat = {.prefix = {"<s>[INST] "},
          .system = {"<<SYS>>\n{x}\n<</SYS>>\n\n"},
          .user = {"{x} [/INST]"},
          .default_system = kLlama2System,
          .tool_style = ToolStyle::kNone,
          .markers = {"<s>", "</s>"},
          .signature = "[INST]",
          .stops = {"</s>"},
          .separator = {"</s><s>[INST] "},
          .suffix = {"</s>"}};
  table.add("llama");
  chat.system = {"{x}\n\n"};
  chat.system_place = SystemPlace::kLastPrompt;
  chat.default_system = "";
  chat.user = {"{x}[/INST]"};
  chat.separator = {"</s>[INST] "};
  table.add("mistral_nemo");

  chat = llama3().joined();
  chat.prefix = {"<|begin_of_text|>"};
  chat.observation = llama3().prompt("tool");
  chat.between_results = "<|eot_id|><|start_header_id|>tool<|end_header_id|>\n\n";
  chat.tool_style = ToolStyle::kSwiftLlama3;
  table.add("llama3");
  chat.system = {llama3().message("system", "Cutting Knowledge Date: December 2023\nToday Date: {date}\n\n{x}")};
  chat.system_place = SystemPlace::kOwnTurnAlways;
  table.add("llama3_2");

  chat = gemma().joined();
  chat.prefix = {"<bos>"};
  table.add("gemma");
  chat.system = {"{x}\n\n"};
  chat.system_place = SystemPlace::kFirstPrompt;
  chat.trims_answers = true;
  table.add("gemma3_text");

  chat = phi3().joined();
  chat.uses_framing = true;
  table.add("phi3");
  chat = phi4().joined();
  chat.uses_framing = true;
  table.add("phi4");

  chat = {.user = {"[Round {round1}]\n\n问：{x}\n\n答："},
          .answer_header = "答：",
          .tool_style = ToolStyle::kNone,
          .signature = "[Round",
          .separator = {"\n\n"},
          .suffix = {eos()},
          .uses_framing = true};
  table.add("chatglm2");
  chat = {.system = {"<|system|>\n{x}"},
          .user = {"<|user|>\n{x}<|assistant|>\n"},
          .observation = {"\n{x}<|assistant|>\n"},
          .answer_header = "<|assistant|>\n",
          .before_calls = "<|assistant|>",
          .between_results = "<|observation|>\n",
          .tool_style = ToolStyle::kSwiftChatGlm,
          .markers = {"<|user|>", "<|assistant|>"},
          .signature = "[gMASK]",
          .stops = {"<|user|>", "<|observation|>", "<|endoftext|>"},
          .suffix = {"<|user|>"},
          .uses_framing = true,
          .trims_answer_header = true};
  table.add("chatglm4");
  chat.prefix = {"[gMASK]<sop>"};
  chat.tool_style = ToolStyle::kSwiftGlm;
  table.add("glm4");

  std::vector<ChatTemplate> entries = table.take();
  for (ChatTemplate& entry : entries) entry.assembly = Assembly::kJoined;
  entries.push_back(chatglm6b());
  return entries;
}

}  // namespace

const std::vector<ChatTemplate>& known_templates(const DataRules& rules) {
  static const std::vector<ChatTemplate> llama_factory = llama_factory_templates();
  static const std::vector<ChatTemplate> swift = swift_templates();
  return rules.templates == TemplateNames::kSwift ? swift : llama_factory;
}

}  // namespace shardfit
