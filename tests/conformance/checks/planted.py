"""The ports in fixtures/ports: what to run each on and, for a faulty one, where its mistake is."""

TP = "--hp-family qwen3 --hp-mesh tp=2"
MOE = "--hp-family qwen2_moe --hp-mesh tp=2"
CP = "--hp-family qwen3 --hp-mesh cp=2"
DP = "--hp-family qwen3 --hp-mesh dp=2"
DP_TP = "--hp-family qwen3 --hp-mesh dp=2,tp=2"
FSDP = "--hp-family qwen3 --hp-mesh fsdp=2"
PP = "--hp-family qwen3 --hp-mesh pp=2"
DEEP = "num_hidden_layers+tie_word_embeddings"
VL = "--hp-family qwen2_5_vl --hp-mesh tp=2"

CORRECT = {
    TP: [
        "manual_tp:ManualTP",
        "fused_tp:FusedTP",
        "fused_tp:FoldsAFactorIntoTheWeights",
        "sequence_tp:SequenceTP",
        "sequence_tp:SplitLossTP",
        "torch_engines:DTensorTP",
    ],
    MOE: ["expert_parallel:ExpertParallel"],
    CP: ["context_parallel:Ulysses", "context_parallel:GatheredKeys"],
    DP: [
        "torch_engines:ddp",
        "torch_engines:eager_attention",
        "data_parallel:ManualDP",
        "data_parallel:OwnLossDP",
        "data_parallel:EqualLengthsDP",
    ],
    DP_TP: ["data_parallel:ManualDPAndTP"],
    FSDP: ["torch_engines:Fsdp", "torch_engines:CheckpointedFsdp"],
    "--hp-family qwen3 --hp-mesh fsdp=2,tp=2": ["torch_engines:DTensorTP"],
    VL: ["dealt_images:DealtImages"],
    PP: ["pipeline:Pipeline", "pipeline:PipelineWithTheGivenLoss"],
}

# For a mistake in how every gradient is combined, any parameter is the place.
ANY_WEIGHT = ".weight"

# The first variant and check of the default level that show the fault, and a part of the finding's `where`.
FAULTY = {
    TP: {
        "faulty_state:UntiesTheHead": ("tie_word_embeddings", "inventory", "lm_head.weight"),
        "faulty_state:EveryRankKeepsTheFirstShard": ("base", "inventory", "up_proj.weight"),
        "faulty_state:ResetsANormOffTheFirstRank": ("base", "inventory", "model.norm.weight"),
        "faulty_state:LeavesAWeightOnMeta": ("base", "inventory", "layers.1.input_layernorm.weight"),
        "faulty_state:RoundsTheRotaryTable": ("base", "inventory", "rotary_emb.inv_freq"),
        "faulty_state:AddsBiases": ("base", "backward", "up_proj.bias"),
        "faulty_state:FreezesTheShards": ("base", "backward", "gate_proj.weight"),
        "faulty_state:KeepsAStaleCopyForInference": ("base", "step", "up_proj"),
        "faulty_state:ClipsReplicasOnEveryRank": ("base", "step", "gradient norm"),
        "faulty_state:ClipsByTheLocalNorm": ("base", "step", "gradient norm"),
        "faulty_state:LoadsTheFirstRanksShards": ("base", "checkpoint", ANY_WEIGHT),
        "faulty_state:ScalesSmallGradientsUp": ("base", "step", ANY_WEIGHT),
        "faulty_state:CopiesAWeightAtItsFirstInference": ("base", "step", "layers.0.self_attn.q_proj"),
        "faulty_generation:DropsTheTemperature": ("base", "sampling", "step"),
        "faulty_tp:SumsOnlyWholePairsOfRows": ("sequence_length", "forward", "layers.0.self_attn.o_proj"),
        "faulty_state:ForgetsTheOptimizer": ("base", "checkpoint", ANY_WEIGHT),
        "faulty_tp:SkipsTheMlpSum": ("base", "forward", "layers.0.mlp.down_proj"),
        "faulty_tp:AddsTheBiasOnEveryRank": ("attention_bias", "forward", "layers.0.self_attn.o_proj"),
        "faulty_tp:SumsInHalfPrecision": ("base", "forward", "embed_tokens"),
        "faulty_tp:DropsTheLastRowOfAVocabularyShard": ("base", "forward", "embed_tokens"),
        "faulty_tp:SkipsTheHeadNormSum": ("base", "backward", "k_norm.weight"),
        "faulty_tp:SkipsTheKeyValueSum": ("num_key_value_heads", "backward", "self_attn.v_proj"),
        "faulty_tp:DividesTheBias": ("attention_bias", "backward", "o_proj.bias"),
        "faulty_tp:TrainsThePaddingRow": ("pad_token_id", "backward", "embed_tokens.weight"),
        "faulty_tp:SumsGradientsInHalfPrecision": ("base", "backward", "lm_head"),
        "faulty_tp:SkipsTheAttentionSumInOneLayer": ("base", "forward", "layers.1.self_attn.o_proj"),
        "faulty_tp:SumsTheMlpTwice": ("base", "forward", "layers.0.mlp"),
        "faulty_tp:AveragesTheEmbedding": ("base", "forward", "embed_tokens"),
        "faulty_tp:GathersLogitsInReverse": ("base", "forward", "lm_head"),
        "faulty_tp:DealsKeyHeadsRoundRobin": ("base", "forward", "layers.0.self_attn"),
        "faulty_tp:ScalesByTheHiddenSize": ("head_dim", "forward", "layers.0.self_attn"),
        "faulty_tp:HardCodesTheNormEpsilon": ("rope_parameters+rms_norm_eps", "forward", "q_norm"),
        "faulty_tp:SkipsTheMlpInputSum": ("base", "backward", "layers.1.mlp"),
        "faulty_tp:SkipsTheHeadInputSum": ("base", "backward", "lm_head"),
        "faulty_tp:SumsTheOutputGradientToo": ("base", "backward", "layers.1.mlp.down_proj"),
        "faulty_tp:SumsAReplicatedNormsGradient": ("base", "backward", "layers.0.input_layernorm.weight"),
        "faulty_tp:SkipsTheSumWithoutGradients": ("base", "forward", "layers.0.self_attn.o_proj"),
        "faulty_tp:OneRankSkipsASum": ("base", "forward", "layers.0.mlp.down_proj"),
        "faulty_generation:AttendsToLeftPadding": ("base", "generation", "model."),
        "faulty_generation:SkipsTheSumWhenDecoding": ("base", "generation", "layers.0.mlp.down_proj"),
        "faulty_generation:KnowsOneEndToken": ("base", "generation", "step"),
        "faulty_generation:RestartsPositionsWhenDecoding": ("base", "generation", "rotary_emb"),
        "faulty_generation:SamplesApart": ("base", "sampling", "tokens"),
        "faulty_generation:SamplesApartAndReportsTheFirstRank": ("base", "sampling", "step 1"),
        "faulty_generation:NeverSamples": ("base", "sampling", "tokens"),
        "fused_tp:CutsTheFusedWeightEvenly": ("base", "forward", "layers.0.mlp"),
        "fused_tp:SwapsGateAndUp": ("base", "forward", "layers.0.mlp"),
        "fused_tp:TrimsThePaddedVocabularyAtTheFront": ("vocab_size", "forward", "lm_head"),
        "sequence_tp:SkipsTheSequenceNormSum": ("base", "backward", "model.norm.weight"),
        "sequence_tp:PadsTheSequenceInFront": ("base", "generation", "layers.0"),
        "sequence_tp:NormalisesOverItsOwnVocabulary": ("base", "backward", "lm_head"),
        "sequence_tp:SumsTargetsOutsideAutograd": ("base", "backward", "lm_head"),
    },
    MOE: {
        "expert_parallel:SkipsTheScoreSum": ("base", "backward", "layers.1.mlp"),
        "expert_parallel:RankWithNoTokenLeavesTheGraph": ("base", "backward", "mlp.experts"),
        "expert_parallel:WrapsOtherRanksExperts": ("base", "forward", "layers.0.mlp.experts"),
        "expert_parallel:PairsScoresWithTheWrongSlot": ("base", "forward", "layers.0.mlp.experts"),
        "expert_parallel:AlwaysNormalisesTheScores": ("base", "forward", "layers.0.mlp.experts"),
        "expert_parallel:SumsTheSharedExpertTwice": ("base", "forward", "layers.0.mlp.shared_expert"),
        "expert_parallel:WeighsExpertsInHalfPrecision": ("base", "forward", "layers.0.mlp.experts"),
        "pipeline:AveragesTheNormsOfUnlikeExperts": ("base", "step", "gradient norm"),
        "expert_parallel:DividesTheAuxiliaryLoss": ("base", "backward", "loss"),
    },
    PP: {
        "pipeline:ScheduleDividesEarlierBatchesAgain": ("base", "backward", ANY_WEIGHT),
        "pipeline:NewStageClearsTheGradients": ("base", "backward", ANY_WEIGHT),
        "pipeline:LaterStagesRestartThePositions": ("base", "forward", "rotary_emb"),
        "pipeline:LastStageNormsTwice": ("base", "forward", "lm_head"),
        "pipeline:DropsTheLeftoverLayer": (DEEP, "inventory", "layers.4"),
        "pipeline:NeverSumsTheTiedCopies": ("tie_word_embeddings", "backward", "embed_tokens.weight"),
        "pipeline:CountsTheTiedCopyInTheNorm": ("tie_word_embeddings", "step", "gradient norm"),
        "pipeline:ClipsEachStageOnItsOwn": ("base", "step", "gradient norm"),
    },
    CP: {
        "context_parallel:EveryRankStartsAtPositionZero": ("base", "forward", "rotary_emb"),
        "context_parallel:AttendsWithinItsOwnChunk": ("base", "forward", "layers.0.self_attn"),
        "context_parallel:DropsEveryMask": ("base", "forward", "layers.0.self_attn"),
        "context_parallel:KeepsOnlyThePaddingMask": ("base", "forward", "layers.0.self_attn"),
        "context_parallel:DropsTheLeftoverToken": ("sequence_length", "forward", "layers.0.self_attn"),
        "context_parallel:SumsOnlyTheLayersGradients": ("base", "backward", "model.norm.weight"),
        "context_parallel:KeepsOnlyItsOwnKeyGradients": ("base", "backward", "layers.1.self_attn"),
        "context_parallel:ShiftsLabelsWithinAChunk": ("base", "backward", "loss"),
    },
    DP: {
        "data_parallel:SumsTheReplicas": ("base", "backward", ANY_WEIGHT),
        "data_parallel:LosesPositionsOnTheWayToItsLoss": ("base", "backward", "rotary_emb"),
        "data_parallel:RepeatsTheLastTokenWhileOthersDecode": ("base", "generation", "step 3"),
        "data_parallel:PadsBeyondTheTokenLimit": ("base", "generation", "step 8"),
        "data_parallel:SyncsOnlyMatrices": ("base", "backward", "norm.weight"),
        "data_parallel:AveragesTheRanksMeans": ("base", "backward", "lm_head"),
        "data_parallel:DividesWhatIsAccumulatedAgain": ("base", "backward", ANY_WEIGHT),
        "data_parallel:ClearsGradientsWhenTheLengthChanges": ("base", "backward", ANY_WEIGHT),
    },
    DP_TP: {"data_parallel:DividesByTheWorldSize": ("base", "backward", ANY_WEIGHT)},
    FSDP: {
        "data_parallel:ReducesInBfloat16": ("base", "backward", ANY_WEIGHT),
        "data_parallel:LeavesTheLoopAtItsOwnEnd": ("base", "generation", "model"),
    },
    "--hp-family qwen2_5_vl --hp-mesh fsdp=2": {
        "data_parallel:TextRankSkipsTheShardedTower": ("base", "encoder", "visual"),
    },
    VL: {
        "dealt_images:SkipsTheTowersGradientSum": ("base", "backward", "visual"),
        "dealt_images:RankWithNoImageLeavesTheGraph": ("base", "encoder", "visual"),
        "dealt_images:MergesAVideosFrames": ("base", "encoder", "visual"),
        "faulty_encoder:PlansAPatchTwice": ("base", "encoder", "plan_segments"),
        "faulty_encoder:GivesIdleRanksNothing": ("base", "encoder", "plan_segments"),
        "faulty_encoder:IdleRankLeavesTheGraph": ("base", "encoder", "visual"),
        "faulty_encoder:ScalesTheFeatureGradient": ("base", "encoder", "visual"),
        "faulty_encoder:EveryRankEncodesEveryImage": ("base", "encoder", "patch_embed"),
    },
}
