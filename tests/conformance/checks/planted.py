"""The ports in fixtures/ports: what to run each on and, for a faulty one, where its mistake is."""

# By family and mesh. A faulty port's twin is the nearest of its base classes here, or else the library.
CORRECT = {
    ("qwen3", "tp=2"): [
        "manual_tp:ManualTP",
        "checkpoints:WholeTensors",
        "checkpoints:ReadsItsShards",
        "fused_tp:FusedTP",
        "fused_tp:FoldsAFactorIntoTheWeights",
        "sequence_tp:SequenceTP",
        "sequence_tp:SplitLossTP",
        "torch_engines:DTensorTP",
        "uneven_tp:WholeWhereUneven",
        "uneven_tp:UnevenTP",
        "noise:SeedsEachRank",
        "noise:SlicesAWholeMask",
        "low_precision:OwnNorm",
        "adapters:Adapters",
        "adapters:OnlyAdaptersLearn",
        "as_users_get_it:LeavesTpAlone",
    ],
    ("phi3", "tp=2"): ["noise:SharedResidualMasks"],
    ("deepseek_v3", "dp=2"): ["adapters:BalancedRouters"],
    ("qwen2_moe", "tp=2"): [
        "expert_parallel:ExpertParallel",
        "checkpoints:ExpertsFromAFolder",
        "as_users_get_it:KeepsTransformersExperts",
    ],
    ("qwen3", "cp=2"): [
        "context_parallel:Ulysses",
        "context_parallel:GatheredKeys",
        "split_cache:SplitKeys",
        "trainer_losses:LossByChunks",
    ],
    ("qwen3", "dp=2"): [
        "torch_engines:ddp",
        "torch_engines:eager_attention",
        "data_parallel:ManualDP",
        "data_parallel:OwnLossDP",
        "data_parallel:EqualLengthsDP",
    ],
    ("qwen3", "dp=2,tp=2"): ["data_parallel:ManualDPAndTP"],
    ("qwen3", "fsdp=2"): ["torch_engines:Fsdp", "torch_engines:CheckpointedFsdp", "checkpoints:FusedFsdp"],
    ("qwen3", "fsdp=2,tp=2"): ["torch_engines:DTensorTP"],
    ("qwen2_5_vl", "tp=2"): ["dealt_images:DealtImages", "dealt_images:KeepsItsOwnPixelGradients"],
    ("qwen2_5_vl", "fsdp=2"): ["data_parallel:FsdpBesideAWholeTower"],
    ("qwen3", "pp=2"): ["pipeline:Pipeline", "pipeline:PipelineWithTheGivenLoss"],
    ("qwen3", "tp=4"): ["rings:RingLogits"],
    ("qwen3", "cp=3"): ["rings:RingKeys"],
    ("qwen3", "tp=2,sp=1"): ["sequence_tp:SequenceWhereEven"],
    ("qwen2_moe", "tp=2,ep=2"): ["uneven_experts:UnevenExperts", "uneven_experts:DealsOnlyEvenCounts"],
    ("gemma3_text", "tp=2"): ["special_layers:CappedHead"],
    ("deepseek_v3", "tp=2"): ["special_layers:LatentAttention"],
    ("qwen4_moe", "tp=2"): ["special_layers:LinearAttention"],
}

# For a mistake in how every gradient is combined, any parameter is the place.
ANY_WEIGHT = ".weight"
DEEP = "num_hidden_layers+tie_word_embeddings"
ROPE = "rope_parameters+rms_norm_eps"
SHARED_WIDTH = "shared_expert_intermediate_size"
TOP_1 = "num_local_experts+num_experts_per_tok"
TOWER = "num_heads+spatial_merge_size"

# By the family, mesh and model of a cell in the default plan: the check that catches the fault there,
# a part of the finding's `where`, and the condition without which the fault doesn't show, if there is one.
FAULTY = {
    ("qwen3", "tp=2", "base"): {
        "faulty_state:EveryRankKeepsTheFirstShard": ("inventory", "up_proj.weight"),
        "faulty_state:ResetsANormOffTheFirstRank": ("inventory", "model.norm.weight"),
        "faulty_state:LeavesAWeightOnMeta": ("inventory", "layers.1.input_layernorm.weight"),
        "faulty_state:RoundsTheRotaryTable": ("inventory", "rotary_emb.inv_freq"),
        "faulty_state:AddsBiases": ("backward", "up_proj.bias"),
        "faulty_state:FreezesTheShards": ("backward", "gate_proj.weight"),
        "faulty_state:KeepsAStaleCopyForInference": ("step", "up_proj"),
        "faulty_state:ClipsReplicasOnEveryRank": ("step", "gradient norm"),
        "faulty_state:ClipsByTheLocalNorm": ("step", "gradient norm"),
        "faulty_state:LoadsTheFirstRanksShards": ("checkpoint", ANY_WEIGHT),
        "faulty_state:ScalesSmallGradientsUp": ("step", ANY_WEIGHT),
        "faulty_state:CopiesAWeightAtItsFirstInference": ("step", "layers.0.self_attn.q_proj"),
        "faulty_generation:DropsTheTemperature": ("sampling", "step"),
        "faulty_state:ForgetsTheOptimizer": ("checkpoint", ANY_WEIGHT),
        "checkpoints:OnlyTheFirstRankGathers": ("checkpoint", "autograd_collectives.py"),
        "checkpoints:TakesTheHeadSizeFromTheShard": ("checkpoint", "layers.0.self_attn.q_proj"),
        "checkpoints:ExportsThroughHalfPrecision": ("checkpoint", ANY_WEIGHT),
        "checkpoints:ExportsTheWeightsThatItWasBuiltWith": ("checkpoint", "embed_tokens"),
        "checkpoints:ExportsAnotherConfig": ("checkpoint", "config.json"),
        "checkpoints:ExportsWithoutTheHead": ("checkpoint", "lm_head"),
        "checkpoints:DropsTheMomentumOnAnotherMesh": ("checkpoint", "embed_tokens"),
        "checkpoints:JoinsShardsInReverse": ("checkpoint", "embed_tokens"),
        "checkpoints:OverwritesInPlace": ("checkpoint", "checkpoints.py"),
        "checkpoints:TidiesUpOnlyInAHandler": ("checkpoint", "checkpoints.py"),
        "checkpoints:StartsAfreshWithoutTheFile": ("checkpoint", "load"),
        "checkpoints:ClearsTheWeightsBeforeItReads": ("checkpoint", "embed_tokens"),
        "checkpoints:MisspellsAPromise": ("checkpoint", "checkpoint_promises"),
        "checkpoints:OneRankReadsTheWholeFolder": ("checkpoint", "build_from_folder"),
        "checkpoints:OneRankMapsTheWholeFolder": ("checkpoint", "build_from_folder"),
        "checkpoints:CannotSaveTwice": ("checkpoint", "checkpoints.py"),
        "checkpoints:OnlyOneRankSeesTheDamage": ("checkpoint", "load"),
        "faulty_tp:SkipsTheMlpSum": ("forward", "layers.0.mlp.down_proj"),
        "faulty_tp:SumsInHalfPrecision": ("forward", "embed_tokens"),
        "faulty_tp:DropsTheLastRowOfAVocabularyShard": ("forward", "embed_tokens"),
        "faulty_tp:SkipsTheHeadNormSum": ("backward", "k_norm.weight"),
        "faulty_tp:SumsGradientsInHalfPrecision": ("backward", "lm_head"),
        "faulty_tp:SkipsTheAttentionSumInOneLayer": ("forward", "layers.1.self_attn.o_proj"),
        "faulty_tp:SumsTheMlpTwice": ("forward", "layers.0.mlp"),
        "faulty_tp:AveragesTheEmbedding": ("forward", "embed_tokens"),
        "faulty_tp:GathersLogitsInReverse": ("forward", "lm_head"),
        "faulty_tp:DealsKeyHeadsRoundRobin": ("forward", "layers.0.self_attn"),
        "faulty_tp:SkipsTheMlpInputSum": ("backward", "layers.1.mlp"),
        "faulty_tp:SkipsTheHeadInputSum": ("backward", "lm_head"),
        "faulty_tp:SumsTheOutputGradientToo": ("backward", "layers.1.mlp.down_proj"),
        "faulty_tp:SumsAReplicatedNormsGradient": ("backward", "layers.0.input_layernorm.weight"),
        "faulty_tp:SkipsTheSumWithoutGradients": ("forward", "layers.0.self_attn.o_proj"),
        "faulty_tp:OneRankSkipsASum": ("forward", "layers.0.mlp.down_proj"),
        "faulty_generation:AttendsToLeftPadding": ("generation", "model."),
        "faulty_generation:SkipsTheSumWhenDecoding": ("generation", "layers.0.mlp.down_proj"),
        "faulty_generation:KnowsOneEndToken": ("generation", "step"),
        "faulty_generation:RestartsPositionsWhenDecoding": ("generation", "rotary_emb"),
        "faulty_generation:SamplesApart": ("sampling", "tokens"),
        "faulty_generation:SamplesApartAndReportsTheFirstRank": ("sampling", "step 1"),
        "faulty_generation:IgnoresTopP": ("sampling", "tokens"),
        "faulty_generation:IgnoresTopPAndShowsOnlyTokens": ("sampling", "tokens"),
        "faulty_generation:SamplesALittleTooHot": ("sampling", "tokens"),
        "faulty_generation:SeesOnlyTheLastTokenWithoutACache": ("generation", "layers.0.self_attn"),
        "faulty_generation:NeverSamples": ("sampling", "tokens"),
        "fused_tp:CutsTheFusedWeightEvenly": ("forward", "layers.0.mlp"),
        "fused_tp:SwapsGateAndUp": ("forward", "layers.0.mlp"),
        "sequence_tp:SkipsTheSequenceNormSum": ("backward", "model.norm.weight"),
        "sequence_tp:PadsTheSequenceInFront": ("generation", "layers.0"),
        "sequence_tp:NormalisesOverItsOwnVocabulary": ("backward", "lm_head"),
        "sequence_tp:SumsTargetsOutsideAutograd": ("backward", "lm_head"),
        "faulty_state:ForgetsAdamsStepCount": ("checkpoint", ANY_WEIGHT),
        "faulty_state:LeavesTheHeadNormsOutOfTheNorm": ("step", "gradient norm"),
        "faulty_state:ClipsAllButOneWeight": ("step", "layers.0.mlp.up_proj.weight"),
        "checkpoints:ExportsKeysAsValuesInHalfPrecision": ("checkpoint", "layers.1.self_attn.v_proj"),
        "checkpoints:ExportsOneShard": ("checkpoint", "layers.1.mlp.up_proj"),
        "faulty_generation:KeepsTheCacheUnordered": ("generation", "step"),
        "noise:GivesAllHeadsOneSeed": ("dropout", "layers.0.self_attn"),
        "noise:PromisesEitherSeeding": ("dropout", "layers.0.self_attn"),
        "noise:RecomputesWithNewMasks": ("dropout", "layers.1"),
        "noise:LosesTheRandomStateWhenAskedToCheckpoint": ("dropout", "layers.1"),
        "noise:TurnsDropoutOff": ("dropout", "dropout"),
        "noise:StartsEachLayerFromOneState": ("dropout", "layers.0.self_attn"),
        "noise:LeavesTheMaskOutOfTheBackwardPass": ("dropout", "gradients"),
        "low_precision:CastsTheRotaryTableToo": ("precision", "rotary_emb"),
        "low_precision:TakesPositionsInTheModelsDtype": ("precision", "rotary_emb"),
        "low_precision:HasAShortRotaryTable": ("precision", "rotary_emb"),
        "low_precision:NormsInTheModelsDtype": ("precision", "layers.1.post_attention_layernorm"),
        "low_precision:NormsHeadsInTheModelsDtype": ("precision", "layers.1.self_attn.q_norm"),
        "low_precision:SumsInFloat8UnderBfloat16": ("precision", "embed_tokens"),
        "low_precision:HalvesBfloat16Gradients": ("precision", "up_proj.weight"),
        "adapters:EachRankDrawsItsAdapter": ("inventory", "layers.0.mlp.up_proj.down"),
        "adapters:NeverSumsTheAdaptersGradient": ("step", "layers.0.mlp.up_proj.down"),
        "adapters:StartsItsAdapterAwayFromZero": ("forward", "layers.0.mlp.up_proj"),
        "as_users_get_it:ReturnsTheModelUntouched": ("backward", "tp"),
        "as_users_get_it:OnlyWaitsForTheOthers": ("backward", "tp"),
    },
    ("qwen3", "tp=2", "usage"): {
        "as_users_get_it:ThawsTheShards": ("backward", "embed_tokens.weight", "frozen_weights"),
        "as_users_get_it:SetsAForwardThatAModeSwitchRemoves": ("backward", "k_norm", "from_pretrained"),
        "as_users_get_it:SumsOnlyWithinACall": ("backward", "layers.1", "gradient_checkpointing"),
        "as_users_get_it:TakesEveryMaskForBoolean": ("backward", "layers.0.self_attn", "eager_attention"),
        "low_precision:CompressesFloat32Sums": ("backward", "embed_tokens", "float32"),
    },
    ("phi3", "tp=2", "base"): {
        "noise:SeedsResidualMasksApart": ("dropout", "layers.0.self_attn"),
    },
    ("deepseek_v3", "dp=2", "sizes1"): {
        "adapters:BalancesByItsOwnCounts": ("step", "e_score_correction_bias"),
    },
    ("qwen2_moe", "tp=2", "usage"): {
        "as_users_get_it:LeavesTheCountOfExperts": ("backward", "layers.0.mlp.experts", "grouped_mm"),
    },
    ("qwen2_moe", "tp=2", "usage2"): {
        "as_users_get_it:DoesNotSayThatSlotsAreMarked": ("backward", "layers.0.mlp.experts", "batched_mm"),
    },
    ("qwen3", "pp=2", "base"): {
        "pipeline:ScheduleDividesEarlierBatchesAgain": ("backward", ANY_WEIGHT),
        "pipeline:NewStageClearsTheGradients": ("backward", ANY_WEIGHT),
        "pipeline:LastStageNormsTwice": ("backward", "lm_head"),
    },
    ("qwen3", "cp=2", "base"): {
        "context_parallel:EveryRankStartsAtPositionZero": ("backward", "rotary_emb"),
        "context_parallel:AttendsWithinItsOwnChunk": ("backward", "layers.0.self_attn"),
        "context_parallel:DropsEveryMask": ("backward", "layers.0.self_attn"),
        "context_parallel:KeepsOnlyThePaddingMask": ("backward", "layers.0.self_attn"),
        "context_parallel:SumsOnlyTheLayersGradients": ("backward", "model.norm.weight"),
        "context_parallel:KeepsOnlyItsOwnKeyGradients": ("backward", "layers.1.self_attn"),
        "context_parallel:ShiftsLabelsWithinAChunk": ("backward", "loss"),
    },
    ("qwen3", "dp=2", "base"): {
        "data_parallel:LosesPositionsOnTheWayToItsLoss": ("backward", "rotary_emb"),
        "noise:SeedsTheReplicasAlike": ("dropout", "layers.0.self_attn"),
    },
    ("qwen3", "fsdp=2", "base"): {
        "checkpoints:InterleavesFsdpShardsAsForTp": ("checkpoint", "layers.0.mlp.gate_up"),
    },
    ("qwen3", "tp=2", "switches"): {
        "faulty_state:UntiesTheHead": ("inventory", "lm_head.weight", "tie_word_embeddings"),
        "faulty_tp:AddsTheBiasOnEveryRank": ("forward", "layers.0.self_attn.o_proj", "attention_bias"),
        "faulty_tp:DividesTheBias": ("backward", "o_proj.bias", "attention_bias"),
        "faulty_tp:TrainsThePaddingRow": ("backward", "embed_tokens.weight", "pad_token_id"),
        "faulty_tp:ScalesByTheHiddenSize": ("forward", "layers.0.self_attn", "head_dim"),
        "faulty_tp:HardCodesTheNormEpsilon": ("forward", "q_norm", ROPE),
        "uneven_tp:AddsTheBiasOnEveryRankWhereItSplits": (
            "forward",
            "layers.0.self_attn.o_proj",
            "attention_bias",
        ),
    },
    ("qwen3", "tp=4", "switches"): {
        "rings:PlacesLogitsAgainstTheRing": ("backward", "lm_head"),
    },
    ("qwen3", "tp=2,sp=1", "switches"): {
        "sequence_tp:SkipsTheNormSumWhereItSplits": ("backward", "model.norm.weight"),
    },
    ("qwen3", "dp=2,tp=2", "switches"): {
        "data_parallel:SyncsOnlyTheWholeWeights": ("backward", ANY_WEIGHT),
    },
    ("qwen3", "cp=3", "switches"): {
        "rings:PlacesKeysAgainstTheRing": ("backward", "layers.0.self_attn"),
    },
    ("qwen3", "pp=2", "deep"): {
        "pipeline:LaterStagesRestartThePositions": ("forward", "rotary_emb"),
        "pipeline:DropsTheLeftoverLayer": ("inventory", "layers.4", DEEP),
        "pipeline:NeverSumsTheTiedCopies": ("backward", "embed_tokens.weight", "tie_word_embeddings"),
        "pipeline:CountsTheTiedCopyInTheNorm": ("step", "gradient norm", "tie_word_embeddings"),
        "pipeline:ClipsEachStageOnItsOwn": ("step", "gradient norm"),
        "faulty_schedule:GPipeDividesByTheMicrobatches": ("backward", ANY_WEIGHT),
    },
    ("qwen3", "tp=2", "sizes1"): {
        "faulty_tp:SumsOnlyWholePairsOfRows": ("forward", "layers.0.self_attn.o_proj", "sequence_length"),
        "faulty_tp:SkipsTheKeyValueSum": ("backward", "self_attn.v_proj", "num_key_value_heads"),
        "fused_tp:TrimsThePaddedVocabularyAtTheFront": ("forward", "lm_head", "vocab_size"),
        "uneven_tp:DropsTheLeftoverMlpColumn": ("inventory", "layers.0.mlp", "intermediate_size"),
    },
    ("qwen3", "cp=2", "sizes1"): {
        "split_cache:CountsAnEmptyShard": ("generation", "layers.0.self_attn", "sequence_length"),
        "trainer_losses:IgnoresShiftedLabels": ("backward", "loss"),
        "trainer_losses:IgnoresTheTrainersCount": ("backward", "loss"),
        "trainer_losses:WeighsItsOwnMean": ("backward", "loss"),
        "split_cache:AveragesTheShards": ("generation", "layers.0.self_attn"),
        "context_parallel:DropsTheLeftoverToken": ("forward", "layers.0.self_attn", "sequence_length"),
        "context_parallel:GivesEveryLayerTheFirstOnesMask": (
            "forward",
            "layers.1.self_attn",
            "use_sliding_window",
        ),
    },
    ("qwen3", "dp=2", "sizes1"): {
        "noise:SeedsTheReplicasAlike": ("dropout", "layers.0.self_attn"),
        "data_parallel:SumsTheReplicas": ("backward", ANY_WEIGHT),
        "data_parallel:RepeatsTheLastTokenWhileOthersDecode": ("generation", "step 3"),
        "data_parallel:PadsBeyondTheTokenLimit": ("generation", "step 8"),
        "data_parallel:SyncsOnlyMatrices": ("backward", "norm.weight"),
        "data_parallel:AveragesTheRanksMeans": ("backward", "lm_head"),
        "data_parallel:DividesWhatIsAccumulatedAgain": ("backward", ANY_WEIGHT),
        "data_parallel:ClearsGradientsWhenTheLengthChanges": ("backward", ANY_WEIGHT),
    },
    ("qwen3", "dp=2,tp=2", "sizes1"): {
        "data_parallel:DividesByTheWorldSize": ("backward", ANY_WEIGHT),
    },
    ("qwen3", "fsdp=2", "sizes1"): {
        "checkpoints:InterleavesFsdpShardsAsForTp": ("checkpoint", "layers.0.mlp.gate_up"),
        "data_parallel:ReducesInBfloat16": ("backward", ANY_WEIGHT),
        "data_parallel:LeavesTheLoopAtItsOwnEnd": ("generation", "model"),
    },
    ("qwen3", "tp=2", "sizes2"): {
        "uneven_tp:DropsTheLeftoverGroupOfHeads": ("inventory", "layers.0.self_attn", "num_attention_heads"),
    },
    ("qwen3", "tp=2", "sizes3"): {
        "uneven_tp:TakesItsFirstHeadToStartAGroup": (
            "backward",
            "layers.0.self_attn",
            "num_attention_heads_6",
        ),
    },
    ("qwen3", "tp=4", "sizes4"): {
        "uneven_tp:RepeatsKeyHeadsInTurn": ("backward", "layers.0.self_attn", "num_key_value_heads_2"),
    },
    ("qwen2_moe", "tp=2", "base"): {
        "checkpoints:BroadcastsTheFirstRanksExperts": ("checkpoint", "layers.0.mlp.experts"),
        "expert_parallel:SkipsTheScoreSum": ("backward", "layers.1.mlp"),
        "expert_parallel:RankWithNoTokenLeavesTheGraph": ("backward", "mlp.experts"),
        "expert_parallel:WrapsOtherRanksExperts": ("forward", "layers.0.mlp.experts"),
        "expert_parallel:PairsScoresWithTheWrongSlot": ("forward", "layers.0.mlp.experts"),
        "expert_parallel:AlwaysNormalisesTheScores": ("forward", "layers.0.mlp.experts"),
        "expert_parallel:SumsTheSharedExpertTwice": ("forward", "layers.0.mlp.shared_expert"),
        "expert_parallel:WeighsExpertsInHalfPrecision": ("forward", "layers.0.mlp.experts"),
        "pipeline:AveragesTheNormsOfUnlikeExperts": ("step", "gradient norm"),
        "expert_parallel:DividesTheAuxiliaryLoss": ("backward", "loss"),
    },
    ("qwen2_moe", "tp=2", "switches"): {
        "uneven_experts:NeverNormalisesTheScores": ("forward", "layers.0.mlp", "norm_topk_prob"),
        "uneven_experts:SplitsADenseLayerLikeASharedExpert": (
            "forward",
            "layers.0.mlp.down_proj",
            "mlp_only_layers",
        ),
        "uneven_experts:AlwaysGivesTheQueriesABias": ("backward", "q_proj.bias", "qkv_bias"),
    },
    ("qwen2_moe", "tp=2,ep=2", "switches"): {
        "uneven_experts:WrapsTheIdsOfDealtExperts": ("backward", "layers.0.mlp.experts"),
    },
    ("qwen2_moe", "tp=2", "sizes1"): {
        "uneven_experts:FindsTheUpHalfByItsOwnWidth": (
            "inventory",
            "experts.gate_up_proj",
            "moe_intermediate_size",
        ),
        "uneven_experts:DropsTheSharedExpertsLeftoverColumn": (
            "inventory",
            "mlp.shared_expert",
            SHARED_WIDTH,
        ),
    },
    ("qwen2_moe", "tp=2,ep=2", "sizes1"): {
        "uneven_experts:TakesEveryRankToHaveAsManyExperts": ("forward", "mlp.experts", "num_experts"),
    },
    ("qwen2_5_vl", "tp=2", "base"): {
        "dealt_images:SkipsTheTowersGradientSum": ("backward", "visual"),
        "dealt_images:RankWithNoImageLeavesTheGraph": ("encoder", "visual"),
        "dealt_images:PromisesPixelGradients": ("encoder", "pixel_values.grad"),
        "dealt_images:MergesAVideosFrames": ("encoder", "visual"),
        "faulty_encoder:PlansAPatchTwice": ("encoder", "plan_segments"),
        "faulty_encoder:GivesIdleRanksNothing": ("encoder", "plan_segments"),
        "faulty_encoder:IdleRankLeavesTheGraph": ("encoder", "visual"),
        "faulty_encoder:ScalesTheFeatureGradient": ("encoder", "visual"),
        "faulty_encoder:EveryRankEncodesEveryImage": ("encoder", "patch_embed"),
    },
    ("qwen2_5_vl", "fsdp=2", "sizes1"): {
        "data_parallel:TextRankSkipsTheShardedTower": ("encoder", "visual"),
    },
    ("qwen2_5_vl", "tp=2,encoder_cp=2", "sizes1"): {
        "faulty_encoder:ReadsAPackedOffsetOneTooLate": ("encoder", "visual"),
        "faulty_encoder:AttendsToThePadding": ("encoder", "visual"),
        "faulty_encoder:DropsTheOtherRanksGradient": ("encoder", "visual"),
    },
    ("qwen2_5_vl", "tp=2", "sizes1"): {
        "dealt_images:HardCodesTheMergeSize": ("encoder", "visual", TOWER),
    },
    ("qwen3_vl", "cp=2", "base"): {
        "faulty_encoder:SendsNoFeatureForARanksFirstToken": ("encoder", "visual"),
        "faulty_encoder:ForgetsTheTextBetweenFrames": ("encoder", "visual"),
    },
    ("mixtral", "tp=2", "sizes2"): {
        "uneven_experts:DropsTokensBeyondACapacity": ("backward", "layers.0.mlp.experts", TOP_1),
    },
    ("llama", "tp=2", "switches"): {
        "uneven_tp:LeavesOutTheMlpsLastBias": ("forward", "layers.0.mlp.down_proj", "mlp_bias"),
    },
    ("mistral", "cp=2", "sizes3"): {
        "context_parallel:TakesNoMaskToMeanEverything": ("backward", "layers.0.self_attn", "sliding_window"),
    },
    ("gemma3_text", "tp=2", "switches"): {
        "special_layers:CapsWithoutScalingBack": ("forward", "lm_head", "final_logit_softcapping"),
    },
    ("gemma3_text", "cp=2", "sizes3"): {
        "context_parallel:TakesNoMaskToMeanCausal": (
            "backward",
            "layers.1.self_attn",
            "use_bidirectional_attention",
        ),
    },
    ("deepseek_v3", "tp=2", "switches"): {
        "special_layers:SkipsTheInputSumOfFullRankQueries": ("backward", "layers.1.self_attn", "q_lora_rank"),
        "special_layers:AlwaysInterleavesTheRotaryPairs": (
            "forward",
            "layers.0.self_attn",
            "rope_interleave",
        ),
    },
    ("qwen3_5", "tp=2", "sizes1"): {
        "special_layers:DropsTheLeftoverLinearHead": (
            "inventory",
            "linear_attn.out_proj",
            "linear_num_key_heads",
        ),
    },
    ("qwen4_moe", "tp=2", "switches"): {
        "special_layers:RebuildsTheGatedNormWithItsDefaultGate": (
            "forward",
            "linear_attn.norm",
            "output_gate_type",
        ),
        "special_layers:OffsetsNgramsLikeTheVocabulary": ("forward", "ngram_embedding", "ple_layer_ids"),
    },
}

# Faults that need their mesh: on these lesser ones, the same model and check pass.
HIDDEN_ON = {
    "rings:PlacesLogitsAgainstTheRing": ["tp=2"],
    "rings:PlacesKeysAgainstTheRing": ["cp=2"],
    "sequence_tp:SkipsTheNormSumWhereItSplits": ["tp=2"],
    "uneven_experts:WrapsTheIdsOfDealtExperts": ["tp=2"],
    "faulty_encoder:DropsTheOtherRanksGradient": ["tp=2"],
    "data_parallel:SyncsOnlyTheWholeWeights": ["dp=2", "tp=2"],
}

# Conditions that are one with a planted fault, under another family's name for the field.
SAME_CONDITION = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "num_experts+num_experts_per_tok": TOP_1,
    "n_routed_experts+num_experts_per_tok": TOP_1,
}
