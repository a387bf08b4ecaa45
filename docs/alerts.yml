# Prometheus alert rules for a slime-router run. Fit the times to the length of your steps and episodes.
groups:
  - name: slime-router
    rules:
      - alert: SlimeRouterRouterDown
        expr: absent(slime_router_in_flight)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The router does not answer its scrapes.
      - alert: SlimeRouterShardDown
        expr: slime_router_metrics_unreadable{shard!=""} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A shard does not answer, so its sessions cannot go on and no group can be read.
      - alert: SlimeRouterNoWorker
        expr: sum without (state) (slime_router_workers{state=~"healthy|paused"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No worker can serve the policy.
      - alert: SlimeRouterWorkerLost
        expr: slime_router_workers{state=~"down|stale"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A worker is down, or has older weights than the fleet.
      - alert: SlimeRouterFleetLeftPaused
        expr: slime_router_paused_seconds > 1800
        labels: { severity: critical }
        annotations:
          summary: The fleet has been paused for half an hour. Its trainer may have died in an update.
      - alert: SlimeRouterGenerationsHang
        expr: >-
          slime_router_in_flight > 0
          and increase(slime_router_turns_total[30m]) == 0
          and slime_router_paused_seconds == 0
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: Generations are in flight, and none has ended for half an hour.
      - alert: SlimeRouterTrainerStarved
        expr: >-
          slime_router_wanted_groups > 0
          and ignoring (cause) increase(slime_router_groups_read_total{cause="taken"}[30m]) == 0
        for: 30m
        labels: { severity: critical }
        annotations:
          summary: A trainer waits for groups and gets none. The Overview shows what is open.
      - alert: SlimeRouterGroupStuck
        expr: slime_router_oldest_group_seconds > 7200
        labels: { severity: warning }
        annotations:
          summary: A group has waited two hours for a member.
      - alert: SlimeRouterEpisodeStuck
        expr: slime_router_oldest_episode_seconds > 7200
        labels: { severity: warning }
        annotations:
          summary: An episode has been open for two hours. Give sessions a timeout.
      - alert: SlimeRouterTeacherDown
        expr: >-
          slime_router_unscored_rollouts > 0
          and ignoring (state) slime_router_frozen_workers{state="healthy"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Rollouts wait for a teacher that has no healthy worker.
      - alert: SlimeRouterDiskFull
        expr: slime_router_disk_full == 1
        labels: { severity: critical }
        annotations:
          summary: The disk of the store is full, and every turn is refused.
      - alert: SlimeRouterStoreStalled
        expr: slime_router_store_stalled_seconds > 30
        labels: { severity: critical }
        annotations:
          summary: The store is stuck in a write, so no reply is sent.
      - alert: SlimeRouterStoreFillsUp
        expr: >-
          slime_router_disk_bytes > 0.8 * slime_router_max_disk_bytes
          and delta(slime_router_undelivered_rollouts[30m]) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Rollouts that a reader has not passed are piling up in a store that is nearly full.
      - alert: SlimeRouterStoreRefuses
        expr: increase(slime_router_refused_for_room_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: New rollouts get a 507, since a reader is behind or there is none. See GET /readers.
      - alert: SlimeRouterOverloaded
        expr: increase(slime_router_refused_for_load_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Requests get a 429. Raise the limit on open files, or add shards.
      - alert: SlimeRouterRolloutsDropped
        expr: increase(slime_router_dropped_from_disk_total{cause="undelivered"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Unfinished rollouts were dropped for room. That is normal only under a trainer that finishes none, such as stock slime.
      - alert: SlimeRouterTurnsNotStored
        expr: increase(slime_router_tokens_left_out_total{cause="not_stored"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: Sampled tokens could not be written to the store.
      - alert: SlimeRouterTurnsNotRecorded
        expr: increase(slime_router_unrecorded_total{cause=~"unknown_context|no_prompt_ids|passed_through"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Generations were answered but not recorded.
      - alert: SlimeRouterTokensMasked
        expr: increase(slime_router_tokens_masked_total{cause!="other_model"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Sampled tokens were recorded, but cannot train.
      - alert: SlimeRouterEpisodesFail
        expr: >-
          increase(slime_router_outcomes_total{cause="failed"}[30m])
          > ignoring (cause) 0.25 * sum without (cause) (increase(slime_router_outcomes_total[30m]))
        labels: { severity: warning }
        annotations:
          summary: Over a quarter of the episodes end without a reward.
      - alert: SlimeRouterGroupsWasted
        expr: >-
          sum without (cause) (increase(slime_router_groups_read_total{cause!~"taken|uninformative"}[30m]))
          > 0.1 * sum without (cause) (increase(slime_router_groups_read_total[30m]))
        labels: { severity: warning }
        annotations:
          summary: Over a tenth of the groups are skipped as stale, failed, incomplete, late or lost.
      - alert: SlimeRouterRepliesIdentical
        expr: >-
          increase(slime_router_identical_groups_total[30m])
          > 0.5 * sum without (cause) (increase(slime_router_groups_read_total[30m]))
        labels: { severity: warning }
        annotations:
          summary: In most groups every rollout samples the same tokens. Look for a shared seed or a temperature of 0.
